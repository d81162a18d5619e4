"""Newton-Schulz on one block. Start at `plain_newton_schulz`, in newton_schulz.py."""
