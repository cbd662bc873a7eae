"""Writing results as JSON Lines, CSV or Parquet, and resuming a stopped run."""
