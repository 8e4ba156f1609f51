"""Paddle's way to declare parameters: `ParamAttr`, `LayerHelper` and weight norm."""
