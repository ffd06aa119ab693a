"""The cuda backend: a compiler from the graph to generated Triton kernels, run as one CUDA graph."""
