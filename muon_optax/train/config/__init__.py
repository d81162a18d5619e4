"""A run's settings: their tables, how they are read, and which may change along the way."""
