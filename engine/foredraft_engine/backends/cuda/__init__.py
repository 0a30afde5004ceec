"""The `cuda` back end: Triton kernels, replayed as CUDA graphs."""
