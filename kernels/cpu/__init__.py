"""Our own CPU kernels. Start at `backend.py`, which calls the C++ in native/."""
