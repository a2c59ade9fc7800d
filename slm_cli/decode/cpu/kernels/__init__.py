"""The kernels' source. It is imported, and Numba with it, only when there is something to compile.

A kernel takes `(part, parts, rows, ...)`, does share `part` of one step for `rows` tokens, and knows
no architecture. What it computes for a row never depends on the other rows or on the number of parts.
"""
