"""`MLflowLogger`, and the code that collects metrics from a running `fit` or training loop."""
