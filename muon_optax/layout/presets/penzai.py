"""Penzai. `pz.unbind_params` gives a flat tuple of parameters, each with a label for its name."""

from typing import Any

from muon_optax.layout.presets.conventions import Conventions, types_from


def _rename(path: str, nodes: dict[str, Any]) -> str:
    parameter = nodes.get(path.removesuffix("/value/data_array"))
    label = getattr(parameter, "label", None) if types_from(parameter, "penzai") else None
    return label if isinstance(label, str) else path.removesuffix("/data_array")


FAMILY = Conventions(rename=_rename)
