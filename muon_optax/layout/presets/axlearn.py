"""AXLearn. Its attention is `[width, heads, dim]` throughout, which the width shows."""

import re
from typing import Any

from muon_optax.layout.presets.conventions import Conventions, consecutive


def _rename(path: str, nodes: dict[str, Any]) -> str:
    """Q, K and V lie one or two modules deeper than the output projection."""
    return re.sub(r"(?<=/)(i_proj/)+(?=\w+_proj/)", "", path)


FAMILY = Conventions(rename=_rename, order=consecutive)
