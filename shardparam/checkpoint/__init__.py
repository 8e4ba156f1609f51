"""Checkpoints: folders of safetensors files that open under any layout. docs/checkpoints.md gives the format."""
