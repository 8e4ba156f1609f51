"""All that knows Hugging Face's models: their folders, configurations, quantization, names and adapters.

It imports without transformers, peft or PyTorch, and knows nothing of our checkpoints, which use it.
"""
