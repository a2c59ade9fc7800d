"""The kernels' source. It is imported, and Numba with it, only when there is something to compile.

A kernel takes `(part, parts, rows, ...)`, does one thread's `part` of the work for `rows` tokens, and
knows no architecture. What it computes for a row never depends on the other rows or on the number of
parts. Weights lie in panels (see `formats`), and are read by the one inner loop in `tile`.
"""
