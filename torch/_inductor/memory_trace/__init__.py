"""Measures the memory of generated code, without running its kernels."""
