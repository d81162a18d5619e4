"""What a run shows: metrics, logs, plots, and the report of a dry run."""
