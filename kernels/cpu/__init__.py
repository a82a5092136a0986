"""Our own CPU kernels. The C++ is in native/."""
