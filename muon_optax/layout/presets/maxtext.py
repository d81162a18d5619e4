"""MaxText, and T5X, whose layers it descends from.

A scan puts its axis second in every leaf: a query kernel is `[width, layers, heads, dim]`, a
norm's scale `[width, layers]`, and experts are `[experts, layers, in, out]`. Under that axis a
kernel's first axis is its input, except in attention's `out`, whose last is its output.
"""

from muon_optax._common.paths import last, parts
from muon_optax.layout import names
from muon_optax.layout.names import Part
from muon_optax.layout.outline import Outline, members_by_module
from muon_optax.layout.presets.conventions import Conventions, consecutive
from muon_optax.layout.rules import Kind, Reading, Shape, trailing


def _scans(shapes: dict[str, Shape], preset: str | None) -> dict[str, Shape]:
    """Finds the modules whose leaves share their second axis, and in nested scans their third."""
    counts: dict[str, int] = {}
    for module, members in members_by_module(shapes).items():
        count = counts.get(members[0], 0)
        named = names.is_stack(last(module)) and (preset == "maxtext" or "decoder" in parts(module))
        while _is_scanned({n: shapes[n][:1] + shapes[n][1 + count :] for n in members}, named):
            count, named = count + 1, False
        counts.update(dict.fromkeys(members, count))
    return {name: tuple(range(1, 1 + count)) for name, count in counts.items() if count}


def _is_scanned(shapes: dict[str, Shape], named: bool) -> bool:
    """A norm's `[width, layers]` shows it. If the norms are masked out, the names must."""
    if min(map(len, shapes.values())) < 2 or len({shape[1] for shape in shapes.values()}) > 1:
        return False
    matrices = {name: shape for name, shape in shapes.items() if not names.is_vector(name)}
    if not matrices or any(len(s) < 3 for n, s in matrices.items() if names.is_kernel(n)):
        return False
    scales = {s[0] for n, s in shapes.items() if last(n) == "scale" and s[0] != s[1]}
    inputs, outputs = ({s[end] for s in matrices.values() if len(s) > 2} for end in (0, -1))
    if len({shape[0] for shape in shapes.values()}) == 1:  # It could be a stack on the first axis.
        return bool(scales & outputs) and next(iter(shapes.values()))[1] not in outputs
    return bool(scales & inputs) or (named and not scales and bool(inputs))


def _read(outline: Outline) -> dict[str, Reading]:
    ours = outline.preset == "maxtext" or any("token_embedder" in name for name in outline.shapes)
    found = {}
    for name in outline.shapes if ours else outline.orders:
        rank, part = len(outline.layer_shape(name)), outline.part(name)
        if name.endswith("/o_a_proj/kernel") and rank == 3:  # A matrix for each group of heads.
            found[name] = Reading(Kind.HIDDEN, trailing(1, 1))
        if last(name) != "kernel" or rank < 3 or part is None:
            continue
        # A leading axis that is not known to be a stack would be taken for the inputs.
        is_one_layer = name in outline.orders or names.is_numbered(name)
        if is_one_layer and part is Part.OUT:
            found[name] = Reading(Kind.HIDDEN, trailing(rank - 1, 1))
        elif is_one_layer and part not in names.FEED_FORWARD:
            found[name] = Reading(Kind.HIDDEN, trailing(1, rank - 1))
    return found


FAMILY = Conventions(scans=_scans, read=_read, order=consecutive)
