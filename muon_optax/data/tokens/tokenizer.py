"""The byte tokenizer, and Hugging Face tokenizers behind the same few methods."""

import functools
import hashlib
import json
import logging
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike

from muon_optax._common.errors import DataError
from muon_optax.data.tokens.chat import PLAIN_TEMPLATE, ChatTemplate

_MAIN, _CONFIG, _TEMPLATE = "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"
_ROLES_FILE = "special_tokens_map.json"
_EOS_NAMES = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")
_MASK_NAMES = ("[MASK]", "<mask>")
_ROLES = tuple(f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))
# Keys of a config with which `transformers` would tokenize otherwise than tokenizer.json says.
_OVERRIDES = ("add_bos_token", "add_eos_token", "add_prefix_space", "auto_map", "chat_template")
_PROBE = "The QUICK fox's  naïve\tcafe\u0301 ﬁx:\n\n    1234567.89 (中文) unbelievably!"

_log = logging.getLogger(__name__)


class Tokenizer(Protocol):
    """Text to token ids and back.

    Attributes:
        vocab_size: One more than the largest id.
        eos_id: The token that ends a document.
        start_id: The token that training puts before a document, and so the one to put before a
            prompt: the BOS token of a tokenizer that adds one, and else ``eos_id``.
        mask_id: The token that hides another from a masked language model, if there is one.
        fingerprint: Tells this tokenizer from others, wherever it was loaded from.
        chat_templates: Its Jinja chat templates by name, usually just ``"default"``, or none.
    """

    vocab_size: int
    eos_id: int
    start_id: int
    mask_id: int | None
    fingerprint: str
    chat_templates: dict[str, str]

    @property
    def chat(self) -> ChatTemplate | None:
        """Turns chats into ids, if the tokenizer has a chat template."""

    @property
    def byte_counts(self) -> np.ndarray:
        """How many bytes of text each id stands for, for bits a byte. Special tokens have none."""

    def encode(self, text: str) -> np.ndarray:
        """The text's int32 ids, with no special tokens added."""

    def decode(self, ids: ArrayLike) -> str:
        """The text of the ids, with special tokens left out."""

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes the files that ``load_tokenizer`` and `transformers` read.

        They keep the special tokens and the chat template, and make `transformers` begin a text
        with ``start_id`` and add nothing after it, as a prompt needs.
        """


def load_tokenizer(
    name_or_file: str | os.PathLike[str], *, chat_template: str | os.PathLike[str] | None = None
) -> Tokenizer:
    """Loads a tokenizer.

    Args:
        name_or_file: ``"bytes"``, a ``tokenizer.json``, a folder that holds one, or a Hub model.
        chat_template: A file with a Jinja template to use in place of the tokenizer's own, or
            ``"plain"`` for the built-in one, which needs no special tokens of its own.

    Raises:
        DataError: If it cannot be found or read, or has no end-of-document token.

    Example:
        ``load_tokenizer("openai-community/gpt2").encode("Hello")``
    """
    name, path = os.fspath(name_or_file), Path(os.path.expanduser(name_or_file))
    tokenizer: _Tokenizer
    if name == "bytes":
        tokenizer = _ByteTokenizer()
    elif path.exists():
        main = path if path.is_file() else path / _MAIN
        tokenizer = _HFTokenizer(name, lambda f: main if f == _MAIN else main.with_name(f))
    elif path.suffix.lower() == ".json" or not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name):
        raise DataError(f"The tokenizer {name} does not exist.")
    else:
        tokenizer = _HFTokenizer(name, functools.partial(_download, name))
    if chat_template is not None:
        tokenizer.chat_templates = {"default": _read_template(chat_template)}
    return tokenizer


def _read_template(file: str | os.PathLike[str]) -> str:
    try:
        return PLAIN_TEMPLATE if file == "plain" else Path(file).expanduser().read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise DataError(
            f'chat_template must be "plain" or a file with a Jinja template: {error!s:.200}'
        ) from error


class _Tokenizer:
    """What rests on a tokenizer's form as a `tokenizers.Tokenizer` with a config."""

    start_id: int
    chat_templates: dict[str, str]
    _config: dict[str, Any]

    def _copy(self) -> Any:
        raise NotImplementedError

    @functools.cached_property
    def chat(self) -> ChatTemplate | None:
        if "default" not in self.chat_templates:
            return None
        named = {role: name for role in _ROLES if (name := _spelling(self._config.get(role)))}
        return ChatTemplate(self.chat_templates, self._copy(), named)

    def save(self, folder: str | os.PathLike[str]) -> None:
        from tokenizers.processors import TemplateProcessing

        inner, folder = self._copy(), Path(folder)
        if inner.encode("a").ids != [self.start_id, *inner.encode("a", None, False, False).ids]:
            start = inner.id_to_token(self.start_id)
            inner.post_processor = TemplateProcessing(
                [start, "$A"], [start, "$A", f"{start}:1", "$B:1"], [(start, self.start_id)]
            )
        config = {key: value for key, value in self._config.items() if key not in _OVERRIDES}
        # A model's own class rebuilds the tokenizer from its vocabulary, and would lose the start.
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
        # Left to that class, `transformers` 4 would pass token types to a model that has none.
        config.setdefault("model_input_names", ["input_ids", "attention_mask"])
        config["clean_up_tokenization_spaces"] = False  # It would change the generated text.
        if templates := [{"name": k, "template": v} for k, v in self.chat_templates.items()]:
            alone = self.chat_templates.keys() == {"default"}
            config["chat_template"] = self.chat_templates["default"] if alone else templates
        folder.mkdir(parents=True, exist_ok=True)
        (folder / _TEMPLATE).unlink(missing_ok=True)  # It would win over the config's.
        inner.save(str(folder / _MAIN))
        (folder / _CONFIG).write_text(json.dumps(config, indent=2))


class _ByteTokenizer(_Tokenizer):
    """UTF-8 bytes, and two special tokens."""

    vocab_size, eos_id, start_id, fingerprint = 258, 256, 256, "bytes"
    mask_id: int | None = 257

    def __init__(self) -> None:
        self.chat_templates = {"default": PLAIN_TEMPLATE}
        self._config = dict.fromkeys(("bos_token", "eos_token"), _EOS_NAMES[0])
        self._config["mask_token"] = _MASK_NAMES[0]

    @property
    def byte_counts(self) -> np.ndarray:
        return (np.arange(self.vocab_size) < 256).astype(np.int32)

    def encode(self, text: str) -> np.ndarray:
        return np.frombuffer(text.encode(), np.uint8).astype(np.int32)

    def decode(self, ids: ArrayLike) -> str:
        ids = np.asarray(ids)
        return ids[ids < 256].astype(np.uint8).tobytes().decode(errors="replace")

    def _copy(self) -> Any:
        import tokenizers

        # A byte-level vocabulary spells printable bytes as themselves, and others from U+0100.
        alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
        stand_ins = (char for char in alphabet if ord(char) > 255)
        vocab = {chr(b) if chr(b) in alphabet else next(stand_ins): b for b in range(256)}
        inner = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, []))
        inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(False, use_regex=False)
        inner.decoder = tokenizers.decoders.ByteLevel()
        inner.add_special_tokens([_EOS_NAMES[0], _MASK_NAMES[0]])
        return inner


class _HFTokenizer(_Tokenizer):
    def __init__(self, name: str, find: Callable[[str], Path | None]) -> None:
        import tokenizers  # The byte tokenizer does without it.

        files = {file: find(file) for file in (_MAIN, _CONFIG)}
        try:
            files |= {file: find(file) for file in (_TEMPLATE, _ROLES_FILE)}
        except DataError:  # Offline, with a cache that holds all that plain text needs.
            _log.warning("Cannot tell if %s has a %s; going on without one.", name, _TEMPLATE)
        try:
            texts = {k: v.read_text("utf-8-sig") for k, v in files.items() if v and v.is_file()}
            self._config = config = dict(json.loads(texts.get(_CONFIG, "{}")))
            older = json.loads(texts.get(_ROLES_FILE, "{}"))
            for role in older.keys() & {"bos_token", "pad_token", "unk_token"}:
                config.setdefault(role, _spelling(older[role]))
            templates = texts.get(_TEMPLATE) or config.get("chat_template") or []
            if isinstance(templates, str):
                templates = [{"name": "default", "template": templates}]
            self.chat_templates = {entry["name"]: entry["template"] for entry in templates}
            if _MAIN in texts:
                self._inner = tokenizers.Tokenizer.from_str(texts[_MAIN])
        except Exception as error:  # `tokenizers` raises nothing narrower.
            raise DataError(f"{name} is not a Hugging Face tokenizer: {error}") from error
        if _MAIN not in texts:
            raise DataError(f"The tokenizer {name} has no tokenizer.json.")
        # Saved tokenizers often cut and pad to their model's length, which would lose tokens.
        self._inner.no_truncation()
        self._inner.no_padding()
        self._inner.encode_special_tokens = True  # Text that spells one is still text.
        eos_id = self._special(config.get("eos_token") or config.get("sep_token"), _EOS_NAMES)
        if eos_id is None:
            raise DataError(
                f"The tokenizer {name} has no end-of-document token. Name one as eos_token in a "
                f"{_CONFIG} beside it."
            )
        self.eos_id = eos_id
        self.mask_id = self._special(config.get("mask_token"), _MASK_NAMES)
        bos_id = self._special(config.get("bos_token"), ())
        adds_bos = self._inner.encode("a").ids[:1] == [bos_id]
        self.start_id = bos_id if adds_bos and bos_id is not None else eos_id
        # What a config leaves to its class, as GPT-2's does, must be spelled out once it is saved.
        implied = {"eos_token": eos_id, "mask_token": self.mask_id}
        implied |= {} if "bos_token" in config else {"bos_token": self.start_id}
        for role, id_ in implied.items():
            if id_ is not None and not config.get(role):
                config[role] = self._inner.id_to_token(id_)
        vocab = self._inner.get_vocab()
        self.vocab_size: int = max(vocab.values()) + 1
        # By behaviour, because the same tokenizer is spelled differently each time it is saved.
        traits = [sorted(vocab.items()), self.eos_id, self.mask_id, self.encode(_PROBE).tolist()]
        self.fingerprint = hashlib.sha256(json.dumps(traits).encode()).hexdigest()[:16]

    @functools.cached_property
    def byte_counts(self) -> np.ndarray:
        from tokenizers.decoders import ByteLevel

        inner, counts = self._inner, np.zeros(self.vocab_size, np.int32)
        vocab = inner.get_vocab(with_added_tokens=False)
        if isinstance(inner.decoder, ByteLevel):  # It spells each byte as one character.
            counts[list(vocab.values())] = list(map(len, vocab))
        else:  # After another token, since decoders drop the space that begins a text.
            before = self.encode("a").tolist()
            texts = inner.decode_batch([before, *([*before, id_] for id_ in vocab.values())])
            for (token, id_), text in zip(vocab.items(), texts[1:], strict=True):
                is_byte = re.fullmatch(r"<0x[0-9A-F]{2}>", token)
                counts[id_] = 1 if is_byte else len(text.encode()) - len(texts[0].encode())
        for id_, added in inner.get_added_tokens_decoder().items():
            counts[id_] = 0 if added.special else len(added.content.encode())
        return counts

    def encode(self, text: str) -> np.ndarray:
        # The batch call releases the GIL, so readers tokenize side by side.
        (encoding,) = self._inner.encode_batch_fast([text], add_special_tokens=False)
        return np.array(encoding.ids, np.int32)

    def decode(self, ids: ArrayLike) -> str:
        return self._inner.decode(np.asarray(ids).tolist())

    def _copy(self) -> Any:
        return self._inner.from_str(self._inner.to_str())

    def _special(self, named: str | dict[str, str] | None, usual: tuple[str, ...]) -> int | None:
        """The id of the token that the config names, or else of a special one with a usual name."""
        if spelling := _spelling(named):
            return self._inner.token_to_id(spelling)
        added = self._inner.get_added_tokens_decoder().items()
        special = {token.content: id_ for id_, token in added if token.special}
        return next((special[name] for name in usual if name in special), None)


def _spelling(token: str | dict[str, str] | None) -> str | None:
    return token["content"] if isinstance(token, dict) else token


def _download(model: str, file: str) -> Path | None:
    """The model's file from the Hub or its cache, or None if the model has no such file."""
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    from muon_optax._common.http import httpx

    try:
        return Path(hf_hub_download(model, file))
    except (OSError, httpx.HTTPError, errors.HFValidationError) as error:
        # The client reports an answer it does not know, such as a mirror's, as a cache miss.
        root = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
        if isinstance(root, errors.HfHubHTTPError):
            no_model = isinstance(root, errors.RepositoryNotFoundError)
            if (status := root.response.status_code) == 404 and not no_model:
                return None
            cause = "it is missing, private or gated" if no_model else f"HTTP {status}"
        elif isinstance(root, errors.HFValidationError):
            cause = "that is no model id"
        elif try_to_load_from_cache(model, file) is not None:
            return None  # The cache remembers that the model has no such file.
        else:
            cause = f"the Hub cannot be reached ({type(root or error).__name__})"
        raise DataError(
            f'Cannot load the tokenizer {model}: {cause}. Give "bytes", a tokenizer.json, or the '
            "id of a Hub model that you have access to."
        ) from error
