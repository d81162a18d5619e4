"""Hugging Face's `transformers`, as a PyTorch state dict or as a tree with the same names.

A `Linear` is `[out, in]`. GPT-2's `Conv1D` is `[in, out]`, though it too is called `weight`. Fused
experts lie either way (Qwen3-MoE, DeepSeek and Mixtral outputs first; gpt-oss and Llama 4 not),
which their shapes show. A transposed convolution is `[in, out, *window]`.
"""

import re
from typing import Any

from muon_optax._common.paths import last, parent, sibling
from muon_optax.layout import names
from muon_optax.layout.outline import Outline, module_of
from muon_optax.layout.presets.conventions import Conventions, Order
from muon_optax.layout.rules import Kind, Matrix, Reading, trailing

_CONV1D = ("c_attn", "q_attn", "c_proj", "c_fc")


def _rename(path: str, nodes: dict[str, Any]) -> str:
    """Weight normalization keeps a layer's matrix under another name."""
    return re.sub(r"(parametrizations[./]weight[./]original1|weight_v)$", "weight", path)


def _read(outline: Outline) -> dict[str, Reading]:
    return _conv1d_layers(outline) | _transposed_convolutions(outline)


def _transposed_convolutions(outline: Outline) -> dict[str, Reading]:
    """Those that say what they are, and those that upsample with an even window.

    They are needed where the bias does not tell: with as many inputs as outputs, or without one.
    """
    found = {}
    for name, shape in outline.shapes.items():
        if last(name) != "weight" or len(shape) < 3 or outline.depths[name]:
            continue
        layer = "".join(names.words(last(names.layer_of(name))))
        upsamples = re.search("^up$|upsampl|upscal|upconv|resize", layer) and shape[-1] in (2, 4)
        fits = name not in outline.biases or outline.shapes[outline.biases[name]] == shape[1:2]
        if fits and (upsamples or re.search("deconv|convtr|transposed?conv", layer)):
            found[name] = Reading(Kind.HIDDEN, Matrix((0, *range(2, len(shape))), 1))
    return found


def _conv1d_layers(outline: Outline) -> dict[str, Reading]:
    """A GPT-2 block's layers lie as its `c_attn` does, whose longer side is its outputs."""
    blocks = {}
    for name, shape in outline.shapes.items():
        is_matrix = names.is_kernel(name) and len(outline.layer_shape(name)) == 2
        if is_matrix and last(parent(name)) == "c_attn" and shape[-2] != shape[-1]:
            blocks[parent(module_of(name))] = shape[-2] > shape[-1]
    return {
        name: Reading(Kind.HIDDEN, trailing(1, 1, blocks[parent(module_of(name))]))
        for name in outline.shapes
        if last(parent(name)) in _CONV1D and parent(module_of(name)) in blocks
        if names.is_kernel(name) and len(outline.layer_shape(name)) == 2
    }


def _order(name: str, outline: Outline) -> Order | None:
    layer, shape = names.layer_of(name), outline.shapes[name]
    if last(layer) == "query_key_value":  # GPT-NeoX, BLOOM, Falcon, Persimmon.
        return Order.INTERLEAVED
    if sibling(name, "gate_up_proj_bias") in outline.shapes:  # gpt-oss.
        return Order.INTERLEAVED
    # Multi-head GPTBigCode interleaves, and nanoGPT, with the same names and shapes, does not.
    unclear = last(layer) == "c_attn" and last(name) == "weight" and shape[-2] == 3 * shape[-1]
    # CodeGen keeps Q, V and K in four shards.
    sharded = last(layer) == "qkv_proj" and last(parent(layer)) == "attn"
    return None if unclear or sharded else Order.CONSECUTIVE


FAMILY = Conventions(rename=_rename, read=_read, order=_order)
