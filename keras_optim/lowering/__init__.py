"""Prepares a traced graph for code generation: graph → stages → passes over memory."""
