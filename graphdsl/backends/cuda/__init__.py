"""The CUDA back end: generated kernels, run by CuPy or by the simulator."""
