"""Qwen3: Llama, with an RMSNorm on each head's query and key."""

import dataclasses

from muon_optax.models.config import ModelConfig
from muon_optax.models.huggingface.family import Settings, require
from muon_optax.models.huggingface.llama import LLAMA, read_shared
from muon_optax.models.huggingface.qwen2 import read_window, write_qwen


def _read(theirs: Settings) -> ModelConfig:
    require(theirs, {"attention_bias": False})
    theirs = {"num_key_value_heads": 32, "head_dim": 128} | theirs
    return read_shared(theirs, qk_norm=True, sliding_window=read_window(theirs))


QWEN3 = dataclasses.replace(
    LLAMA,
    model_type="qwen3",
    architecture="Qwen3ForCausalLM",
    read=_read,
    write=write_qwen,
    modules={
        **LLAMA.modules,
        "blocks/attention/q_norm": "layers.{}.self_attn.q_norm",
        "blocks/attention/k_norm": "layers.{}.self_attn.k_norm",
    },
)
