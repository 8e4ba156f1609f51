"""Building blocks of the Numba kernels. Importing a module of this package loads Numba."""
