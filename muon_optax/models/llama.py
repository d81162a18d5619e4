"""The former names of `muon_optax.models.huggingface`'s readers."""

from muon_optax.models.huggingface import read_config as read_llama_config
from muon_optax.models.huggingface import read_weights as read_llama_weights

__all__ = ["read_llama_config", "read_llama_weights"]
