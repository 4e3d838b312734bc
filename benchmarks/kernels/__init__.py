"""What can be counted in the CUDA kernels with no GPU: `python -m benchmarks.kernels`."""
