"""Decoders to and from Hugging Face folders of safetensors. A family is a file and a line here."""

import contextlib
import dataclasses
import logging
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors.numpy
from flax import nnx, traverse_util

from muon_optax.models.config import COMPUTE_FIELDS, ModelConfig
from muon_optax.models.huggingface.family import Family, Settings
from muon_optax.models.huggingface.folders import (
    CONFIG,
    GENERATION_CONFIG,
    Location,
    open_tensors,
    read_settings,
    save_origin,
    write_settings,
)
from muon_optax.models.huggingface.gpt2 import GPT2
from muon_optax.models.huggingface.llama import LLAMA
from muon_optax.models.huggingface.mistral import MISTRAL
from muon_optax.models.huggingface.qwen2 import QWEN2
from muon_optax.models.huggingface.qwen3 import QWEN3
from muon_optax.models.huggingface.tensors import HEAD, from_tensors, names_of, to_tensors
from muon_optax.models.transformer import Transformer, abstract_model, flat_weights, merge_lora

__all__ = [
    "export_llama",
    "export_pretrained",
    "load_llama",
    "load_pretrained",
    "read_config",
    "read_weights",
    "save_origin",
]

logger = logging.getLogger(__name__)

# A model that was not imported is exported as the first of these that can hold it.
FAMILIES = {family.model_type: family for family in (LLAMA, MISTRAL, QWEN2, QWEN3, GPT2)}

# Settings of an imported model that would override, or misdescribe, what an export writes.
_STALE = ("rope_parameters", "layer_types", "torch_dtype", "transformers_version", "auto_map")


def load_pretrained(source: Location) -> Transformer:
    """Loads a Llama, Mistral, Qwen2, Qwen3 or GPT-2 model, with float32 weights.

        model = load_pretrained("HuggingFaceTB/SmolLM2-135M")

    Args:
        source: A folder with `config.json` and `model*.safetensors`, or a Hub id.

    Raises:
        ValueError: If the files are damaged, or describe a model that we would compute differently.
        FileNotFoundError: If there is no such folder, and the Hub does not give the model.
    """
    config = read_config(source)
    graphdef, abstract = nnx.split(abstract_model(config))
    return nnx.merge(graphdef, read_weights(source, config, nnx.to_pure_dict(abstract)))


def load_llama(source: Location) -> Transformer:
    """`load_pretrained` under its name in release 0.1. It loads every family."""
    return load_pretrained(source)


def export_pretrained(
    model: Transformer, folder: Location, *, origin: Location | None = None, **settings: Any
) -> None:
    """Writes `config.json` and float32 `model.safetensors`, for `AutoModelForCausalLM`.

        export_pretrained(model, "tuned", origin="HuggingFaceTB/SmolLM2-135M")

    Args:
        model: A decoder that is a Llama, Mistral, Qwen2, Qwen3 or GPT-2. Adapters are merged.
        folder: A local folder, which is created. It must not hold a model already.
        origin: The folder or Hub id that the model was loaded from. Its family, its special
            tokens, its other settings and its `generation_config.json` are then kept.
        **settings: More entries for `config.json`, such as `eos_token_id`.

    Raises:
        ValueError: If no family has the model's architecture.
        FileExistsError: If `folder` holds a model.
    """
    kept = {} if origin is None else read_settings(origin, CONFIG)
    families = sorted(FAMILIES.values(), key=lambda f: f.model_type != kept.get("model_type"))
    if (family := _family_holding(model.config, families)) is None:
        raise ValueError(
            f"this model is none of Hugging Face's {', '.join(FAMILIES)}: it differs from the "
            f"Llama architecture in {_beyond(LLAMA, model.config)}"
        )
    kept = {key: value for key, value in kept.items() if key not in _STALE}
    _export(model, folder, family, kept, settings, origin)


def export_llama(model: Transformer, folder: Location, **settings: Any) -> None:
    """Writes `config.json` and `model.safetensors` for `transformers.LlamaForCausalLM`.

    Args:
        model: A decoder with neither latent attention, experts, nor another family's options.
        folder: A local folder, which is created. It must not hold a model already.
        **settings: More entries for `config.json`, such as `eos_token_id`.

    Raises:
        ValueError: If the model is no Llama; `export_pretrained` knows more families.
        FileExistsError: If `folder` holds a model.
    """
    if beyond := _beyond(LLAMA, model.config):
        raise ValueError(f"this model differs from the Llama architecture in {beyond}")
    _export(model, folder, LLAMA, {}, settings, None)


def read_config(source: Location) -> ModelConfig:
    """Translates `config.json`, and refuses what our decoder would compute differently."""
    family, theirs = _family_of(source)
    try:
        config = family.read(theirs)
    except KeyError as error:
        raise ValueError(f"{source}: {CONFIG} lacks {error}") from error
    except (AttributeError, TypeError, ValueError) as error:
        raise ValueError(f"{source}: {CONFIG}: {error}") from error
    if config.tie_embeddings and _has_own_head(source, family, config):
        logger.warning(
            "%s says tie_word_embeddings, but its %s differs from its embedding: as in "
            "transformers, the two stay apart",
            source,
            HEAD,
        )
        return dataclasses.replace(config, tie_embeddings=False)
    return config


def read_weights(source: Location, config: ModelConfig, like: Any) -> Any:
    """Reads float32 weights, one stack at a time, to the shardings of the nested dict `like`."""
    family, _ = _family_of(source)
    weights = {}
    with open_tensors(source, family.prefix) as unread:
        # A tied pair may be stored as either, or both.
        if config.tie_embeddings and HEAD in unread:
            unread.setdefault(_embedding(family, config), unread.pop(HEAD))

        def read(name: str) -> np.ndarray:
            if (reader := unread.pop(name.removeprefix(family.prefix), None)) is None:
                raise ValueError(
                    f"model_type is {family.model_type!r}, but no model*.safetensors file "
                    f"holds {name}"
                )
            return reader()

        for path, wanted in traverse_util.flatten_dict(like, sep="/").items():
            try:
                value = from_tensors(path, wanted.shape, read, family, config)
            except ValueError as error:
                raise ValueError(f"{source}: {error}") from error
            weights[path] = (
                jax.make_array_from_callback(value.shape, wanted.sharding, value.__getitem__)
                if wanted.sharding
                else jax.device_put(value)
            )
    if extra := [name for name in unread if not name.endswith(family.buffers)]:
        name = HEAD if HEAD in extra else family.prefix + min(extra)
        raise ValueError(f"{source} holds tensors that the config has no place for: {name}")
    return traverse_util.unflatten_dict(weights, sep="/")


def _family_of(source: Location) -> tuple[Family, Settings]:
    theirs = read_settings(source, CONFIG)
    if (family := FAMILIES.get(str(theirs.get("model_type")))) is None:
        raise ValueError(
            f"{source}: {CONFIG}: model_type is {theirs.get('model_type')!r}, and only "
            f"{', '.join(FAMILIES)} are supported"
        )
    if theirs.get("quantization_config"):
        raise ValueError(f"{source} is quantized: use the model that it was made from")
    return family, theirs


def _embedding(family: Family, config: ModelConfig) -> str:
    return names_of("embed/embedding", family, config)[0][0].removeprefix(family.prefix)


def _has_own_head(source: Location, family: Family, config: ModelConfig) -> bool:
    """Whether the files hold a head and an embedding that differ."""
    # Files that cannot be read are for `read_weights` to report: a dry run needs none.
    with contextlib.suppress(KeyError, ValueError), open_tensors(source, family.prefix) as tensors:
        head, embedding = tensors[HEAD], tensors[_embedding(family, config)]
        return not np.array_equal(head(), embedding())
    return False


def _filled(config: ModelConfig) -> ModelConfig:
    """What the weights mean and no more, with one spelling for each architecture."""
    defaults: Settings = {name: getattr(ModelConfig, name) for name in (*COMPUTE_FIELDS, "lora")}
    heads: Settings = (
        {} if config.mla else {"kv_heads": config.kv_groups, "head_dim": config.head_features}
    )
    return dataclasses.replace(config, **defaults | heads)


def _beyond(family: Family, config: ModelConfig) -> str:
    """The settings of `config` that do not survive being written and read as this family's."""
    config = _filled(config)
    back = _filled(family.read(family.write(config)))
    names = [field.name for field in dataclasses.fields(config)]
    lost = [name for name in names if getattr(config, name) != getattr(back, name)]
    return "mla" if "mla" in lost else ", ".join(lost)


def _family_holding(config: ModelConfig, families: Iterable[Family]) -> Family | None:
    for family in families:
        with contextlib.suppress(ValueError):  # The family cannot even have these sizes.
            if not _beyond(family, config):
                return family
    return None


def _export(
    model: Transformer,
    folder: Location,
    family: Family,
    kept: Settings,
    settings: Settings,
    origin: Location | None,
) -> None:
    if "://" in os.fspath(folder):
        raise ValueError(f"{folder} is not a local folder: export to one, and copy it")
    folder, config = Path(folder), _filled(model.config)
    if (folder / CONFIG).exists():
        raise FileExistsError(f"{folder} already holds a model: choose another folder")
    tensors: dict[str, np.ndarray] = {}
    for path, weight in flat_weights(merge_lora(model)).items():
        tensors |= to_tensors(path, np.asarray(weight, np.float32), family, config)
    folder.mkdir(parents=True, exist_ok=True)
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    if origin is not None and (generation := read_settings(origin, GENERATION_CONFIG)):
        write_settings(folder / GENERATION_CONFIG, generation)
    ours = {"architectures": [family.architecture], "model_type": family.model_type}
    # Last, because it marks the folder as a whole model.
    write_settings(
        folder / CONFIG, kept | ours | {"dtype": "float32"} | family.write(config) | settings
    )
