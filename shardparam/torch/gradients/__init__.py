"""The gradients of a module's weights. After `backward`, `weight.grad` is the mean over the replicas, as under DDP."""
