"""Levanter, and any other model made of Haliax's layers.

A Haliax array names its axes, and a layer says which of them are its `In` and `Out`, so nothing
need be inferred. In a path the array inside a `NamedArray` is its child `0`. A checkpoint that is
restored without its model keeps that `0` and loses the names; it is read by its shapes.
"""

import re
from collections.abc import Mapping
from typing import Any

from muon_optax._common.paths import last, parent
from muon_optax.layout.outline import Outline
from muon_optax.layout.presets.conventions import Conventions, consecutive, types_from
from muon_optax.layout.rules import Kind, Matrix, Reading


def _rename(path: str, nodes: dict[str, Any]) -> str:
    if not path.endswith("/0"):
        return path
    wrapper = parent(path)
    restored = re.search(r"(weight|bias)$", wrapper) and f"{wrapper}/1" not in nodes
    return wrapper if restored or "NamedArray" in types_from(nodes.get(wrapper), "haliax") else path


def _axis_names(axes: Any) -> list[str]:
    """Haliax gives axes as one name or `Axis`, as a sequence of those, or as a dict of sizes."""
    several: Any = axes if isinstance(axes, tuple | list | Mapping) else [axes]
    return [getattr(axis, "name", axis) for axis in several]


def _types(outline: Outline) -> dict[str, Reading]:
    known = {}
    for name, path in outline.paths.items():
        array: Any = outline.nodes.get(parent(path))
        if "NamedArray" not in types_from(array, "haliax") or last(parent(path)) != "weight":
            continue
        layer: Any = outline.nodes.get(parent(parent(path)))
        types, axes = types_from(layer, "haliax"), _axis_names(array.axes)
        if "Embedding" in types:
            known[name] = Reading(Kind.EMBEDDING, Matrix())
        elif any("Norm" in kind for kind in types):
            known[name] = Reading(Kind.VECTOR)
        elif hasattr(layer, "In") and hasattr(layer, "Out"):
            outputs = [a for a, axis in enumerate(axes) if axis in _axis_names(layer.Out)]
            inputs = [a for a, axis in enumerate(axes) if axis in _axis_names(layer.In)]
            kind = Kind.HIDDEN
            if "_ConvBase" in types:  # [out, in, *window], where `in` may have been renamed.
                outputs, inputs = outputs[:1], list(range(outputs[0] + 1, len(axes)))
                kind = Kind.FILTER if layer.groups == layer.In.size > 1 else kind
            if inputs and outputs and not set(inputs) & set(outputs):
                known[name] = Reading(kind, Matrix(inputs, outputs))
    return known


FAMILY = Conventions(rename=_rename, types=_types, order=consecutive)
