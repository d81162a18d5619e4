"""What a run keeps: its folder, its checkpoints, and how a saved run is opened."""
