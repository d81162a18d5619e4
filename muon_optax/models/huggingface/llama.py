"""Llama, with SmolLM and its other kin. The families that derive from it start from here."""

import dataclasses
from typing import Any

from muon_optax.models.config import ModelConfig, RopeScaling
from muon_optax.models.huggingface.family import Family, Settings, require

# Our names beside theirs.
_SETTINGS = {
    "vocab_size": "vocab_size",
    "width": "hidden_size",
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "hidden": "intermediate_size",
    "tie_embeddings": "tie_word_embeddings",
    "norm_eps": "rms_norm_eps",
}
# What `transformers` assumes where config.json is silent.
_DEFAULTS = {
    "num_key_value_heads": None,
    "head_dim": None,
    "tie_word_embeddings": False,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10_000.0,
}
_FIXED = {"hidden_act": "silu"}
_UNBIASED = {"attention_bias": False, "mlp_bias": False}


def read_shared(theirs: Settings, **ours: Any) -> ModelConfig:
    """Translates the settings that Llama's descendants share, and adds `ours`."""
    theirs = _DEFAULTS | theirs
    require(theirs, _FIXED)
    # `transformers` 5 moved the RoPE settings into one table, but the older key still wins.
    rope = theirs.get("rope_scaling") or theirs.get("rope_parameters") or {}
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind not in ("default", "llama3"):
        raise ValueError(f"RoPE type {kind!r} is not supported, only 'default' and 'llama3'")
    scaling = None
    if kind == "llama3":
        scaling = RopeScaling(**{f.name: rope[f.name] for f in dataclasses.fields(RopeScaling)})
    return ModelConfig(
        **{name: theirs[key] for name, key in _SETTINGS.items()},
        rope_theta=(theirs | rope)["rope_theta"],
        rope_scaling=scaling,
        **ours,
    )


def write_shared(config: ModelConfig) -> Settings:
    """The inverse of `read_shared`, with the keys that `transformers` 4 and 5 both read."""
    scaling = config.rope_scaling
    return {
        **_FIXED,
        **{key: getattr(config, name) for name, key in _SETTINGS.items()},
        "rope_theta": config.rope_theta,
        "rope_scaling": scaling and {"rope_type": "llama3", **dataclasses.asdict(scaling)},
    }


def _read(theirs: Settings) -> ModelConfig:
    require(theirs, _UNBIASED)
    return read_shared(theirs)


LLAMA = Family(
    model_type="llama",
    architecture="LlamaForCausalLM",
    read=_read,
    write=lambda config: write_shared(config) | _UNBIASED,
    prefix="model.",
    modules={
        "embed": "embed_tokens",
        "blocks/attention_norm": "layers.{}.input_layernorm",
        "blocks/attention/qkv": (
            "layers.{}.self_attn.q_proj",
            "layers.{}.self_attn.k_proj",
            "layers.{}.self_attn.v_proj",
        ),
        "blocks/attention/out": "layers.{}.self_attn.o_proj",
        "blocks/mlp_norm": "layers.{}.post_attention_layernorm",
        "blocks/mlp/gate": "layers.{}.mlp.gate_proj",
        "blocks/mlp/up": "layers.{}.mlp.up_proj",
        "blocks/mlp/down": "layers.{}.mlp.down_proj",
        "norm": "norm",
    },
    buffers=("inv_freq",),
)
