"""Triton kernels. Upper-case arguments are fixed when a kernel is compiled."""
