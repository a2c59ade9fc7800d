"""The CPU back end: Numba kernels, run by a pool of threads without torch."""
