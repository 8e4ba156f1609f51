"""What every layer stands on: errors, dtypes, per-rank settings and threads."""
