"""Our own Triton kernels, with cuBLAS for the products."""
