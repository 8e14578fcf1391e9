"""The CUDA kernels. Each file is imported on the first CUDA call of the op of its name."""
