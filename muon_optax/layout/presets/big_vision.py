"""big_vision and Scenic: Flax's layers, with a few names of their own."""

import re
from typing import Any

from muon_optax._common.paths import last
from muon_optax.layout.outline import Outline
from muon_optax.layout.presets.conventions import Conventions
from muon_optax.layout.rules import Kind, Matrix, Reading


def _rename(path: str, nodes: dict[str, Any]) -> str:
    """Layers are `encoderblock_0` and so on; without a number it is a scan over them."""
    return re.sub(r"\b(encoderblock|encdecblock)/", r"\1_scan/", path)


def _read(outline: Outline) -> dict[str, Reading]:
    """An attention-pooling head asks with learned `probe` tokens."""
    probes = (name for name, shape in outline.shapes.items() if len(shape) == 3 and shape[0] == 1)
    return {name: Reading(Kind.EMBEDDING, Matrix()) for name in probes if last(name) == "probe"}


FAMILY = Conventions(rename=_rename, read=_read)
