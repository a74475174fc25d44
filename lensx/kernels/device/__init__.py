"""Triton kernels, each beside its launcher. Nothing outside this package imports triton."""
