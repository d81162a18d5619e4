"""Mistral: Llama, with a sliding window in its first release."""

import dataclasses

from muon_optax.models.config import ModelConfig
from muon_optax.models.huggingface.family import Settings, require
from muon_optax.models.huggingface.llama import LLAMA, read_shared, write_shared


def _read(theirs: Settings) -> ModelConfig:
    require(theirs, {"layer_types": None})  # With them, `transformers` loads a Ministral.
    theirs = {"num_key_value_heads": 8, "sliding_window": 4096} | theirs
    return read_shared(theirs, sliding_window=theirs["sliding_window"])


MISTRAL = dataclasses.replace(
    LLAMA,
    model_type="mistral",
    architecture="MistralForCausalLM",
    read=_read,
    write=lambda config: write_shared(config) | {"sliding_window": config.sliding_window},
)
