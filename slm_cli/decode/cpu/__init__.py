"""The CPU back end: Numba kernels, run by a team of threads without torch."""
