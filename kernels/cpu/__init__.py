"""The CPU back end: vector kernels generated in Python and compiled by Numba."""
