"""One rank's values of a global array: making, moving and comparing them."""
