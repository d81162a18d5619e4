"""The default policies: what kind of parameter each leaf is, and so where it goes."""

import collections
import dataclasses
import enum
import math
from collections.abc import Iterator

from muon_optax._common.paths import last, parent
from muon_optax.layout import axes, names
from muon_optax.layout.axes import Shape
from muon_optax.layout.rules import Matrix, Rule, matrix_axes


class Kind(enum.Enum):
    """What a leaf is."""

    VECTOR = enum.auto()
    EMBEDDING = enum.auto()
    HEAD = enum.auto()
    HIDDEN = enum.auto()
    HEAD_OR_HIDDEN = enum.auto()


@dataclasses.dataclass(frozen=True)
class Reading:
    """A leaf's kind, and its axes where they are settled."""

    kind: Kind
    matrix: Matrix | None = None


# The kinds that each policy sends to Muon.
POLICIES = {
    "hidden_2d": {Kind.HIDDEN},
    "all_2d": {Kind.HIDDEN, Kind.EMBEDDING, Kind.HEAD, Kind.HEAD_OR_HIDDEN},
}


def read(
    shapes: dict[str, Shape], known: dict[str, Reading], rules: dict[str, Rule]
) -> dict[str, Reading]:
    """Reads every leaf, given what the modules' types and the user's rules have already told."""
    told = {path: reading.matrix for path, reading in known.items()} | rules
    declared = {
        path: min(map(min, matrix_axes(rule, path, len(shapes[path]))))
        for path, rule in told.items()
        if isinstance(rule, Matrix) and len(shapes.get(path, ())) > 2
    }
    depths = axes.stack_depths(shapes, declared) if shapes else {}
    biases = {axes.bias_of(path, shapes) for path in shapes}
    readings = {}
    for path, shape in shapes.items():
        if path in known:
            reading = known[path]
        elif path in biases or names.is_vector(path) or len(shape) - depths[path] < 2:
            reading = Reading(Kind.VECTOR)
        else:
            reading = Reading(Kind.HIDDEN, axes.infer(path, shapes, depths[path]))
        readings[path] = Reading(Kind.VECTOR) if _is_thin(path, shape, reading.matrix) else reading
    readings |= _named_ends(readings)
    return readings | _unnamed_heads(shapes, readings)


def _is_thin(path: str, shape: Shape, matrix: Matrix | None) -> bool:
    """Whether the leaf is empty, or has a single row or column."""
    if 0 in shape or sum(size > 1 for size in shape) < 2:
        return True
    sides = matrix_axes(matrix, path, len(shape)) if matrix else ()
    return any(math.prod(shape[axis] for axis in side) == 1 for side in sides)


def _named_ends(readings: dict[str, Reading]) -> dict[str, Reading]:
    """The heads and embeddings, by their own names or those of modules with no other matrix."""
    matrices = [path for path, reading in readings.items() if reading.kind is not Kind.VECTOR]
    counts = collections.Counter(module for path in matrices for module in _modules(path))
    found = {}
    for path in matrices:
        if readings[path].kind is not Kind.HIDDEN:
            continue
        own = [m for m in _modules(path) if counts[m] == 1 and not names.is_in_block(parent(m))]
        if any(map(names.is_head, [path, *own])):
            found[path] = Reading(Kind.HEAD, readings[path].matrix)
        elif any(map(names.is_embedding, [path, *own])) or names.is_learned_token(path):
            found[path] = Reading(Kind.EMBEDDING, readings[path].matrix)
    return found


def _modules(path: str) -> Iterator[str]:
    while path := parent(path):
        yield path


def _unnamed_heads(shapes: dict[str, Shape], readings: dict[str, Reading]) -> dict[str, Reading]:
    """Looks for a matrix that maps an embedding back to its rows."""
    named = any(reading.kind is Kind.HEAD for reading in readings.values())
    hidden = [path for path, reading in readings.items() if reading.kind is Kind.HIDDEN]
    found = {}
    for table, reading in readings.items():
        if reading.kind is not Kind.EMBEDDING or len(shapes[table]) != 2:
            continue
        if names.is_positional(table) or last(table) == "kernel" or axes.bias_of(table, shapes):
            continue
        vocabulary = shapes[table][0]
        users = [path for path in hidden if vocabulary in shapes[path]]
        for path in users:
            outputs = shapes[path][0 if axes.stores_outputs_first(path, shapes) else -1]
            if len(shapes[path]) != 2 or outputs != vocabulary:
                continue
            in_block = names.is_in_block(_below_shared_module(path, table))
            if len(users) == 1 and shapes[path][0] != shapes[path][1] and not (named and in_block):
                found[path] = Reading(Kind.HEAD, readings[path].matrix)
            elif not (named or in_block):
                found[path] = Reading(Kind.HEAD_OR_HIDDEN, readings[path].matrix)
    return found


def _below_shared_module(path: str, other: str) -> str:
    others = set(_modules(other))
    return path.removeprefix(next((module for module in _modules(path) if module in others), ""))
