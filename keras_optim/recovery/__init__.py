"""`Recover`: going back to a good copy of the model when training breaks."""
