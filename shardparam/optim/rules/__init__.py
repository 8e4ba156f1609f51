"""Update rules, and the optimizers that are named after them."""
