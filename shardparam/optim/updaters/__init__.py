"""The ways in which a rule is applied: by one fused kernel, to runs of elements, or to whole tensors."""
