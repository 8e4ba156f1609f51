"""Exporting a split model by its own `save_pretrained`, which is given tensors that are fetched as they are written."""
