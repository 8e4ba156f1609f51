"""Variables, parameters and their tuples: values, gradients and resharding."""
