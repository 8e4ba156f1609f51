"""Fully sharded training: gathering slices along an axis, and reduce-scattering their gradients."""
