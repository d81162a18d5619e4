"""Rows in order: cursors, the shares of readers, and the map-style loader."""
