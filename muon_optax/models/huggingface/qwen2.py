"""Qwen2 and Qwen2.5: Llama, with biases on Q, K and V."""

import dataclasses

from muon_optax.models.config import ModelConfig
from muon_optax.models.huggingface.family import Settings
from muon_optax.models.huggingface.llama import LLAMA, read_shared, write_shared


def read_window(theirs: Settings) -> int | None:
    """Qwen's sliding window, which is off unless switched on, and then spares the first layers."""
    window = theirs.get("sliding_window", 4096) if theirs.get("use_sliding_window") else None
    layers, spared = theirs["num_hidden_layers"], theirs.get("max_window_layers", 28)
    sliding = {kind == "sliding_attention" for kind in theirs.get("layer_types") or ()}
    sliding = sliding or {layer >= spared for layer in (0, layers - 1)}
    if window and len(sliding) > 1:
        raise ValueError("a sliding window in only some of the layers is not supported")
    return window if True in sliding else None


def write_qwen(config: ModelConfig) -> Settings:
    """Llama's settings, and the inverse of `read_window`."""
    if config.sliding_window is None:
        return write_shared(config) | {"use_sliding_window": False}
    window = {"sliding_window": config.sliding_window, "max_window_layers": 0}
    return write_shared(config) | {"use_sliding_window": True, **window}


def _read(theirs: Settings) -> ModelConfig:
    theirs = {"num_key_value_heads": 32} | theirs
    return read_shared(theirs, biases="qkv", sliding_window=read_window(theirs))


QWEN2 = dataclasses.replace(
    LLAMA, model_type="qwen2", architecture="Qwen2ForCausalLM", read=_read, write=write_qwen
)
