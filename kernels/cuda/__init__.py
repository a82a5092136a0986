"""Our own Triton kernels, with cuBLAS for the products. Start at `backend.py`."""
