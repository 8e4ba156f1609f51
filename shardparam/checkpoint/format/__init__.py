"""What a checkpoint's files hold: safetensors, the manifest, and the names of files and tensors."""
