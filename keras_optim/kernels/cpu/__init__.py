"""Kernels for CPUs, written as LLVM assembly."""
