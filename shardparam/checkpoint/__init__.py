"""Checkpoints: folders of safetensors files that open under any layout. docs/checkpoints.md gives the format.

- `format` says what the files hold, and `disk` how they are held, locked and replaced on any file system.
- `reading` has `load` and `open_checkpoint`, `writing` has `save`, and `tools` has what the commands do.
- `contents` turns the arguments of `save` and `load` into variables, and `series` keeps a run's checkpoints by step.
"""
