"""Sharded modules (ZeRO-3): a unit's weights are gathered while it runs, and its gradients reduce-scattered."""
