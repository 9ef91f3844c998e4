"""The CUDA back end: kernels compiled by NVRTC and launched through CuPy."""
