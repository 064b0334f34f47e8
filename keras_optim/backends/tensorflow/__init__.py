"""TensorFlow backend: our kernels as a custom op on a CPU, and TensorFlow's own ops elsewhere."""
