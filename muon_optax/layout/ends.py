"""Tells a model's hidden matrices from its ends, and from arrays that only look like matrices.

Muon is for maps from one hidden vector to another. A table is read a row at a time, a classifier
gives one score a row, and a depthwise convolution mixes no channels: these do better with Adam.
"""

import collections
import dataclasses
import math
import re

from muon_optax._common.paths import last, parent, parts
from muon_optax.layout import names
from muon_optax.layout.outline import Outline, module_of, modules_around
from muon_optax.layout.rules import Kind, Reading, matrix_axes

_IMAGE_CHANNELS = 4  # The most that an image, or a latent one, is taken to have.
_SHORT_FILTER = 4  # The taps of the temporal convolutions in state-space models.
_CLASSIFIER_INPUTS = 64  # A narrower MLP may as well be a piece of some larger model.


def classify(outline: Outline, readings: dict[str, Reading], typed: set[str]) -> dict[str, Reading]:
    """`readings`, with the right kind for each hidden leaf that is something else.

    `typed` are the leaves whose layers' types have settled whether they are depthwise.
    """

    def marked(kinds: dict[str, Kind]) -> dict[str, Reading]:
        return readings | {name: Reading(k, readings[name].matrix) for name, k in kinds.items()}

    readings = marked(_named_ends(readings))
    vocabularies = _vocabularies(outline, readings)
    readings = marked(dict.fromkeys(_tables(outline, readings, typed), Kind.EMBEDDING))
    filters = _filters(outline, _layers(outline, readings), bool(vocabularies))
    readings = marked({name: Kind.FILTER for name in filters if name not in typed})
    readings = marked(_vocabulary_heads(outline, readings, vocabularies))
    has_head = any(r.kind in (Kind.HEAD, Kind.HEAD_OR_HIDDEN) for r in readings.values())
    layers = _layers(outline, readings)
    last_layers = _named_last(layers) or ([] if has_head else _dead_end(outline, layers))
    return marked(dict.fromkeys(last_layers, Kind.HEAD))


def _named_ends(readings: dict[str, Reading]) -> dict[str, Kind]:
    """The heads and embeddings, by their own names or those of modules with no other matrix."""
    matrices = [name for name, reading in readings.items() if reading.kind is not Kind.VECTOR]
    counts = collections.Counter(module for name in matrices for module in modules_around(name))
    found = {}
    for name in matrices:
        if readings[name].kind is not Kind.HIDDEN:
            continue
        alone = (module for module in modules_around(name) if counts[module] == 1)
        own = [name, *(module for module in alone if not names.is_in_block(parent(module)))]
        if any(map(names.is_head, own)):
            found[name] = Kind.HEAD
        elif any(map(names.is_embedding, own)) or names.is_learned_token(name):
            found[name] = Kind.EMBEDDING
    return found


def _hidden(readings: dict[str, Reading]) -> list[str]:
    return [name for name, reading in readings.items() if reading.kind is Kind.HIDDEN]


def _tables(outline: Outline, readings: dict[str, Reading], typed: set[str]) -> list[str]:
    """Learned tokens and positions: by name, or as a bare `[1, ..., width]`, made to broadcast."""

    def broadcasts(name: str) -> bool:
        shape = outline.layer_shape(name)
        bare = not (names.is_kernel(name) or outline.part(name) or names.is_convolution(name))
        return bare and len(shape) > 2 and shape[0] == 1 and shape[-1] in outline.widths(name)

    untyped = (n for n in _hidden(readings) if n not in typed and n not in outline.biases)
    return [name for name in untyped if names.is_table(name) or broadcasts(name)]


def _vocabularies(outline: Outline, readings: dict[str, Reading]) -> dict[str, int]:
    """The embeddings of tokens, and their numbers of rows."""
    return {
        name: outline.shapes[name][0]
        for name, reading in readings.items()
        if reading.kind is Kind.EMBEDDING and len(outline.shapes[name]) == 2
        if not (names.is_positional(name) or last(name) == "kernel" or name in outline.biases)
    }


def _vocabulary_heads(
    outline: Outline, readings: dict[str, Reading], vocabularies: dict[str, int]
) -> dict[str, Kind]:
    """Looks for a matrix that maps an embedding back to its rows."""
    named = any(reading.kind is Kind.HEAD for reading in readings.values())
    hidden, found = _hidden(readings), {}
    for table, vocabulary in vocabularies.items():
        users = [name for name in hidden if vocabulary in outline.shapes[name]]
        for name in users:
            shape, matrix = outline.shapes[name], readings[name].matrix
            if (
                len(shape) != 2
                or not matrix
                or shape[matrix_axes(matrix, name, 2)[1][0]] != vocabulary
            ):
                continue
            others = set(modules_around(table))
            shared = next((module for module in modules_around(name) if module in others), "")
            in_block = names.is_in_block(name.removeprefix(shared))
            if len(users) == 1 and shape[0] != shape[1] and not (named and in_block):
                found[name] = Kind.HEAD
            elif not (named or in_block):
                found[name] = Kind.HEAD_OR_HIDDEN
    return found


@dataclasses.dataclass(frozen=True)
class _Layer:
    """A hidden matrix as a map of channels. `window` is empty unless it is a convolution."""

    inputs: int
    outputs: int
    window: tuple[int, ...]
    stacked: bool


def _layers(outline: Outline, readings: dict[str, Reading]) -> dict[str, _Layer]:
    layers = {}
    for name in _hidden(readings):
        shape, matrix = outline.shapes[name], readings[name].matrix
        if matrix is None:
            continue
        ins, outs = ([shape[a] for a in side] for side in matrix_axes(matrix, name, len(shape)))
        inputs, window = math.prod(ins), []
        if len(ins) > (1 if names.is_convolution(name) else 2):
            inputs, *window = ins if names.suggests_outputs_first(name) else ins[::-1]
        stacked = len(ins) + len(outs) < len(shape)
        layers[name] = _Layer(inputs, math.prod(outs), tuple(window), stacked)
    return layers


def _filters(outline: Outline, layers: dict[str, _Layer], reads_tokens: bool) -> list[str]:
    """The depthwise convolutions.

    Their kernels have one input channel, as has the first layer of a network for grey images or
    for sound. But that one is alone, and it feeds a convolution that mixes, or is all that makes
    its number of channels.
    """
    single = [name for name, layer in layers.items() if layer.window and layer.inputs == 1]
    convolutions = [layer for layer in layers.values() if layer.window and layer.inputs > 1]
    reads_more = reads_tokens or any(c.inputs <= _IMAGE_CHANNELS for c in convolutions)

    def is_first(name: str) -> bool:
        if len(single) > 1 or reads_more:
            return names.is_first(name) and not names.is_in_block(name)
        layer = layers[name]
        feeds = any(c.inputs == layer.outputs and math.prod(c.window) > 1 for c in convolutions)
        makers = sum(other.outputs == layer.outputs for other in layers.values())
        return feeds or (makers == 1 < len(layers) and not names.is_in_block(name))

    def is_named_filter(name: str) -> bool:
        short, long, *more = sorted(outline.layer_shape(name))
        taps = not more and short <= _SHORT_FILTER < long and names.is_convolution(name)
        return taps or (names.is_depthwise(name) and min(layers[name].inputs, short) == 1)

    unnamed = [name for name in single if not is_first(name)]
    plain = (name for name in layers if len(outline.layer_shape(name)) > 1)
    return unnamed + list(filter(is_named_filter, plain))


def _named_last(layers: dict[str, _Layer]) -> list[str]:
    """Layers that are named as the last of a convolutional network, and that narrow or are `fc`."""
    if not any(layer.window for layer in layers.values()):
        return []
    outside = [n for n in layers if not names.is_in_block(module_of(n)) and not layers[n].stacked]
    dense = [name for name in outside if not layers[name].window]
    found = [n for n in outside if names.is_last(n) and 4 * layers[n].outputs <= layers[n].inputs]
    return found + [
        name for name in dense if len(dense) == 1 and last(names.layer_of(name)) == "fc"
    ]


def _dead_end(outline: Outline, layers: dict[str, _Layer]) -> list[str]:
    """An unnamed last layer: the only one, outside all blocks, whose outputs nothing takes in.

    An image's few channels come in as well, so a convolution that gives them back counts too.
    """
    convolves = any(layer.window for layer in layers.values())
    made = collections.Counter(layer.outputs for layer in layers.values())
    taken = {layer.inputs for layer in layers.values()}
    pointwise = {layer.inputs for layer in layers.values() if math.prod(layer.window) == 1}
    norms = outline.norms.get("", set())

    def depth(name: str) -> int:
        """How deep a layer lies; a `Sequential`'s list does not count."""
        return sum(not re.fullmatch(r"\d+|layers", key) for key in parts(module_of(name) or "0"))

    def ends(name: str, layer: _Layer) -> bool:
        bias = outline.shapes[outline.biases[name]] if name in outline.biases else ()
        if math.prod(bias) != layer.outputs or max(bias, default=0) != layer.outputs:
            return False
        if layer.stacked or made[layer.outputs] > 1 or layer.outputs in norms:
            return False
        narrows = 4 * layer.outputs <= layer.inputs
        if layer.window:
            is_image = layer.outputs <= _IMAGE_CHANNELS and layer.outputs not in pointwise
            return narrows and (is_image or layer.outputs not in taken)
        fed = layer.inputs in made or (convolves and any(layer.inputs % n == 0 for n in made))
        classifies = convolves or (narrows and layer.inputs >= _CLASSIFIER_INPUTS)
        routes = {"gate", "gating", "router"}.intersection(names.words(name))
        return fed and classifies and layer.outputs not in taken and not routes

    outermost = min(map(depth, layers), default=0)
    found = [n for n, layer in layers.items() if depth(n) == outermost and ends(n, layer)]
    return found if len(found) == 1 else []
