"""The trial of a block: runs of a copy on made-up values, which show whether its features may stay split."""
