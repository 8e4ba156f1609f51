"""Integer geometry: which rank holds which box. Nothing here knows a communicator."""
