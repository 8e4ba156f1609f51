"""Reducing gradients over ranks. `Reducer` is the way in."""
