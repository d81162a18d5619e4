"""A trained model's text, and its export. Both go by one `Usage`, so they cannot disagree."""

import dataclasses
import logging
import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from flax import nnx

from muon_optax._common.errors import TrainError, blame
from muon_optax.data import Tokenizer
from muon_optax.models import Transformer, export_pretrained, generate, merge_lora
from muon_optax.models.huggingface import folders
from muon_optax.models.transformer import abstract_model
from muon_optax.train.storage.records import find_record, locate, no_checkpoint
from muon_optax.train.storage.runs import load_model, origin_of, tokenizer_of

logger = logging.getLogger(__name__)

# Keys of `generation_config.json` that change the greedy text of `transformers`, and not ours.
# Each is beside the value at which it does nothing.
_UNUSED = {
    **dict.fromkeys(("bad_words_ids", "begin_suppress_tokens", "sequence_bias", "stop_strings")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id")),
    **dict.fromkeys(("min_length", "min_new_tokens", "no_repeat_ngram_size"), 0),
    "num_beams": 1,
}


class Usage(NamedTuple):
    """How a run's model is prompted, and where its text ends.

    Attributes:
        tokenizer: It begins a text as training did.
        context: The longest rows that the model has been trained on, here or where it came from.
        settings: What `config.json` needs beside the architecture and its origin's settings.
        generation: The whole of `generation_config.json`.
    """

    tokenizer: Tokenizer
    context: int
    settings: dict[str, Any]
    generation: dict[str, Any]


def usage_of(run: str | os.PathLike[str], model: Transformer) -> Usage:
    """That of the Hugging Face model which a run descends from, plus what training has taught."""
    if (record := find_record(*locate(run))) is None:
        raise no_checkpoint(run)
    tokenizer = tokenizer_of(run, record)
    with origin_of(run) as origin:
        names = folders.CONFIG, folders.GENERATION_CONFIG
        theirs, generation = (folders.read_settings(origin, n) if origin else {} for n in names)
    settings: dict[str, Any] = {}
    if not theirs:
        settings = {"bos_token_id": tokenizer.start_id, "eos_token_id": tokenizer.eos_id}
        if padding := list(range(tokenizer.vocab_size, model.embed.num_embeddings)):
            generation = settings | {"suppress_tokens": padding}
    if not generation:  # `transformers` then takes these from config.json.
        generation = {k: v for k, v in (theirs | settings).items() if k.endswith("_token_id")}

    ends = _ends(generation)
    taught = [
        tokenizer.eos_id,
        *([tokenizer.chat.end_id] if record.chats and tokenizer.chat else []),
    ]
    if not set(taught) <= set(ends):
        generation["eos_token_id"] = list(dict.fromkeys(ends + taught))
    if (context := model.config.learned_positions) is None:
        context = max(record.longest, theirs.get("max_position_embeddings") or 0)
        settings["max_position_embeddings"] = context
    return Usage(tokenizer, context, settings, generation)


def sample_text(
    model: Transformer,
    run: str | os.PathLike[str],
    prompt: str = "",
    *,
    chat: bool = False,
    system: str | None = None,
    tokens: int | None = None,
    temperature: float = 0.7,
    seed: int = 0,
) -> str:
    """`prompt` and its continuation, or with `chat` the assistant's answer to it.

    Args:
        model: The model of `run`.
        run: `RUN` or `RUN@STEP`.
        prompt: The start of a document, or the user's message.
        chat: Whether to go through the chat template.
        system: With `chat`, the system message.
        tokens: The most to add. By default 200 bytes or 50 tokens, or what the context has left.
        temperature: 0 is greedy.
        seed: Seeds the draws.
    """
    tokenizer, context, _, generation = usage_of(run, model)
    given = _prompt_ids(tokenizer, prompt, chat, system)
    if unused := [key for key, off in _UNUSED.items() if generation.get(key) not in (None, off)]:
        logger.warning(
            "sample does not apply the model's %s. transformers does, so its text may differ",
            ", ".join(unused),
        )
    if tokens is None:
        tokens = 200 if tokenizer.fingerprint == "bytes" or chat else 50
        tokens = min(tokens, context - len(given) + 1) if len(given) < context else tokens
    with blame("cannot sample"):
        added = generate(
            _as_exported(model),
            given,
            max_tokens=tokens,
            context=context,
            temperature=temperature,
            seed=seed,
            eos_id=_ends(generation),
            suppress_tokens=generation.get("suppress_tokens") or (),
            repetition_penalty=generation.get("repetition_penalty") or 1.0,
        )
    if added and len(given) + len(added) > context + 1:
        logger.warning(
            "the text outgrew the model's context, so it saw only the last %d tokens. "
            "transformers would show it all of them, and go on differently",
            context,
        )
    return tokenizer.decode(added if chat else given + added)


def export_run(run: str | os.PathLike[str], folder: str | os.PathLike[str]) -> None:
    """Writes a run's model, with its adapters merged, and its tokenizer, for `transformers`."""
    model, _ = load_model(run)
    usage, folder = usage_of(run, model), os.path.expanduser(folder)
    with blame(f"cannot export {run}"), origin_of(run) as origin:
        export_pretrained(model, folder, origin=origin, **usage.settings)
        folders.write_settings(Path(folder, folders.GENERATION_CONFIG), usage.generation)
        usage.tokenizer.save(folder)


def _ends(generation: dict[str, Any]) -> list[int]:
    ends = generation.get("eos_token_id")
    return [] if ends is None else np.ravel(ends).tolist()


def _prompt_ids(tokenizer: Tokenizer, prompt: str, chat: bool, system: str | None) -> list[int]:
    try:
        (prompt + (system or "")).encode()
    except UnicodeEncodeError:
        raise TrainError("the prompt is not valid UTF-8: check the terminal's encoding") from None
    if not chat:
        return [tokenizer.start_id, *tokenizer.encode(prompt).tolist()]
    if tokenizer.chat is None:
        raise TrainError("this run's tokenizer has no chat template: leave --chat out")
    turns = {"system": system, "user": prompt}
    messages = [{"role": role, "content": text} for role, text in turns.items() if text is not None]
    return tokenizer.chat.prompt(messages).tolist()


def _as_exported(model: Transformer) -> Transformer:
    """With merged adapters and float32 products: rounding can tip the choice of a token."""
    model = merge_lora(model)
    exact = abstract_model(dataclasses.replace(model.config, dtype="float32"))
    return nnx.merge(nnx.graphdef(exact), nnx.state(model))
