"""Lazy construction: a constructor is recorded, and each rank later makes only its slices."""
