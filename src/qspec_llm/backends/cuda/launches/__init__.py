"""Each op as launches of kernels, with one file for each kind of op."""
