"""Works out a leaf's input and output axes from its name and its siblings' shapes."""

import collections
import math

from muon_optax._common.paths import last, parent, parts, sibling
from muon_optax.layout import names
from muon_optax.layout.rules import Matrix

Shape = tuple[int, ...]
_QUERY = ("query", "q", "q_proj", "wq")
_KEY_VALUE = ("key", "k", "k_proj", "wk", "value", "v", "v_proj", "wv")
_OUT = ("out", "o", "o_proj", "out_proj", "wo")


def trailing(inputs: int, outputs: int, outputs_first: bool = False) -> Matrix:
    """The matrix whose last axes are so many input axes and so many output axes."""
    axes = range(-inputs - outputs, 0)
    if outputs_first:
        return Matrix(axes[outputs:], axes[:outputs])
    return Matrix(axes[:inputs], axes[inputs:])


def bias_of(path: str, shapes: dict[str, Shape]) -> str | None:
    """The path of the bias that goes with a kernel."""
    for name in names.bias_names(path):
        bias = sibling(path, name)
        # A `b` with as many axes as its `w` is a matrix, as in LoRA.
        if bias != path and bias in shapes and _rank(shapes[bias]) < len(shapes[path]):
            return bias
    return None


def _rank(shape: Shape) -> int:
    return sum(size != 1 for size in shape)


def stores_outputs_first(path: str, shapes: dict[str, Shape]) -> bool:
    """Whether a kernel is `[..., out, in]`: by its bias if that tells, and else by its name."""
    shape, bias = shapes[path], bias_of(path, shapes)
    first, final = shape[:-1], shape[:-2] + shape[-1:]
    if bias and first != final and shapes[bias] in (first, final):
        return shapes[bias] == first
    return names.suggests_outputs_first(path)


def stack_depths(shapes: dict[str, Shape], declared: dict[str, int]) -> dict[str, int]:
    """How many leading axes of each leaf are known to count layers or experts.

    A module is a stack if all its leaves share a leading axis, and its name says so, or its
    biases and norm scales have that axis too, or all its larger leaves are `declared` to have so
    many stack axes.
    """
    depths = {}

    def visit(name: str, members: dict[str, list[str]], depth: int) -> None:
        children: dict[str, dict[str, list[str]]] = collections.defaultdict(dict)
        for path, keys in members.items():
            if keys:
                children[keys[0]][path] = keys[1:]
        named = names.is_stack(name) and not any(key.isdigit() for key in children)
        while True:
            rest = {path: shapes[path][depth:] for path in members}
            told = all(declared.get(p, 0) > depth for p, shape in rest.items() if len(shape) > 2)
            if not _is_stacked(rest, named or told):
                break
            depth, named = depth + 1, False
        depths.update(dict.fromkeys(members, depth))
        for key, below in children.items():
            visit(key, below, depth)

    visit("", {path: parts(path) for path in shapes}, 0)
    return depths


def _is_stacked(shapes: dict[str, Shape], told: bool) -> bool:
    if len({shape[:1] for shape in shapes.values()}) != 1 or max(map(len, shapes.values())) < 3:
        return False
    vectors = [shape for path, shape in shapes.items() if names.is_vector(path)]
    kernels = [s for p, s in shapes.items() if names.is_kernel(p) and not names.is_vector(p)]
    if any(len(s) < 2 for s in shapes.values()) or any(len(s) < 3 for s in kernels):
        return False
    # One module's own bias proves nothing: [4, 8] fits [4, 4, 8] stacked or as a DenseGeneral.
    return told or (bool(vectors) and len(set(map(parent, shapes))) > 1)


def infer(path: str, shapes: dict[str, Shape], depth: int) -> Matrix | None:
    """The one reading of a leaf with `depth` stack axes, or None if that is not settled."""
    shape = shapes[path]
    outputs_first = stores_outputs_first(path, shapes)
    if math.prod(shape[:-2]) == 1 and (len(shape) == 2 or not names.is_kernel(path)):
        return trailing(1, 1, outputs_first)
    if not outputs_first and (attention := _attention(path, shapes)):
        return attention
    rank = len(shape) - depth
    if rank == 2:
        return trailing(1, 1, outputs_first)
    readings = _fitting_bias(path, shapes, depth, outputs_first)
    if len(readings) == 1:
        return trailing(*readings[0], outputs_first)
    # Without a name, only a small, odd, square window is taken for a convolution's.
    window = shape[2:] if outputs_first else shape[:2]
    plain_window = len(shape) == 4 and depth == 0 and window in ((1, 1), (3, 3), (5, 5), (7, 7))
    if names.is_convolution(path) or (plain_window and names.is_kernel(path)):
        return trailing(rank - 1, 1, outputs_first)
    return None


def _attention(path: str, shapes: dict[str, Shape]) -> Matrix | None:
    """Flax attention: `[..., width, heads, dim]` projections and a `[..., heads, dim, width]`."""
    module = parent(path)
    name = last(module)

    def find(options: tuple[str, ...]) -> Shape:
        paths = (sibling(module, option) + path.removeprefix(module) for option in options)
        return next((shapes[p] for p in paths if p in shapes), ())

    query, out = find(_QUERY), find(_OUT)
    if name not in _QUERY + _KEY_VALUE + _OUT or not len(query) == len(out) == len(shapes[path]):
        return None
    per_head = query[:-3] == out[:-3] and query[-2] == out[-3]
    stacked = query[:-2] == out[:-2]
    if not per_head or stacked:
        return None
    return trailing(2, 1) if name in _OUT else trailing(1, 2)


def _fitting_bias(
    path: str, shapes: dict[str, Shape], depth: int, outputs_first: bool
) -> list[tuple[int, int]]:
    """The counts of input and output axes under which the bias is `[*stack, *outputs]`."""
    bias, shape = bias_of(path, shapes), shapes[path]
    if bias is None:
        return []
    inputs = len(shape) - len(shapes[bias])
    readings = []
    for stack in range(depth, len(shape) - inputs):
        outputs = len(shape) - stack - inputs
        start = stack if outputs_first else stack + inputs
        if inputs > 0 and shapes[bias] == shape[:stack] + shape[start : start + outputs]:
            readings.append((inputs, outputs))
    return readings
