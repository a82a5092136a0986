"""Our own Triton kernels. cuBLAS does the products, unless they must be batch-invariant. Start at `backend.py`."""
