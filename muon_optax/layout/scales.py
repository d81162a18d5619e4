"""Moved to `blocks`."""

from muon_optax.layout.blocks import scale_rule

__all__ = ["scale_rule"]
