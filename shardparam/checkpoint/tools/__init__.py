"""What the commands `merge` and `diff` do. They need no MPI, and their memory does not grow with the model."""
