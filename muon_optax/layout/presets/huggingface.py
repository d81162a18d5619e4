"""Hugging Face's `transformers`, as a PyTorch state dict or as a tree with the same names.

A `Linear` is `[out, in]`. GPT-2's `Conv1D` is `[in, out]`, though it too is called `weight`. Fused
experts lie either way (Qwen3-MoE, DeepSeek and Mixtral outputs first; gpt-oss and Llama 4 not),
which their shapes show.
"""

import re
from typing import Any

from muon_optax._common.paths import last, parent, sibling
from muon_optax.layout import names
from muon_optax.layout.outline import Outline, module_of
from muon_optax.layout.presets.family import Family, Order
from muon_optax.layout.rules import Kind, Reading, trailing

_CONV1D = ("c_attn", "q_attn", "c_proj", "c_fc")


def _rename(path: str, nodes: dict[str, Any]) -> str:
    """Weight normalization keeps a layer's matrix under another name."""
    return re.sub(r"(parametrizations[./]weight[./]original1|weight_v)$", "weight", path)


def _read(outline: Outline) -> dict[str, Reading]:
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


FAMILY = Family(rename=_rename, read=_read, order=_order)
