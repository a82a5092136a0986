"""Our own Triton kernels. cuBLAS multiplies plain weights, unless that must be invariant. Start at `backend.py`."""
