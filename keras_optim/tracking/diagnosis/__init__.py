"""Says what went wrong in a run, from its logged curves alone."""
