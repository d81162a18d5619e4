"""What every part needs, written once: tree paths, argument checks and errors."""
