"""The readout and tree attention: Triton kernels and their PyTorch twins. Knows tensors only."""
