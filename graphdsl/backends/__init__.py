"""What runs a graph: generated CPU code, CUDA kernels, or NumPy."""
