"""PyTorch backend. Hyperparameters stay on the CPU, so an eager step never waits for a GPU."""
