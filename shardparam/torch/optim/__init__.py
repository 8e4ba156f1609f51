"""PyTorch's optimizers with sharded state, and a step's backward passes."""
