"""PyTorch modules as parameters. PyTorch itself is imported only when one is given."""
