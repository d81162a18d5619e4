"""The byte tokenizer, and Hugging Face tokenizers behind the same few methods."""

import hashlib
import json
import os
import re
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike

from muon_optax._common.errors import DataError

_CONFIG = "tokenizer_config.json"
_EOS_NAMES = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")
_MASK_NAMES = ("[MASK]", "<mask>")
_PROBE = "The QUICK fox's  naïve\tcafe\u0301 ﬁx:\n\n    1234567.89 (中文) unbelievably!"


class Tokenizer(Protocol):
    """Text to token ids and back.

    Attributes:
        vocab_size: One more than the largest id.
        eos_id: The token between documents.
        mask_id: The token that hides another from a masked language model, if there is one.
        fingerprint: Tells this tokenizer from others, wherever it was loaded from.
    """

    vocab_size: int
    eos_id: int
    mask_id: int | None
    fingerprint: str

    def encode(self, text: str) -> np.ndarray:
        """The text's int32 ids, with no special tokens added."""

    def decode(self, ids: ArrayLike) -> str:
        """The text of the ids, with special tokens left out."""

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes the files that ``load_tokenizer`` and `transformers` read."""


def load_tokenizer(name_or_file: str | os.PathLike[str]) -> Tokenizer:
    """Loads ``"bytes"``, a ``tokenizer.json``, a folder that holds one, or a Hub model's."""
    name, path = os.fspath(name_or_file), Path(os.path.expanduser(name_or_file))
    if name == "bytes":
        return _ByteTokenizer()
    if path.exists():
        main = path if path.is_file() else path / "tokenizer.json"
        return _HFTokenizer(name, main, main.with_name(_CONFIG))
    if path.suffix.lower() == ".json" or not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name):
        raise DataError(f"The tokenizer {name} does not exist.")
    return _HFTokenizer(name, _download(name, "tokenizer.json"), _download(name, _CONFIG))


class _ByteTokenizer:
    """UTF-8 bytes, and two special tokens."""

    vocab_size, eos_id, fingerprint = 258, 256, "bytes"
    mask_id: int | None = 257

    def encode(self, text: str) -> np.ndarray:
        return np.frombuffer(text.encode(), np.uint8).astype(np.int32)

    def decode(self, ids: ArrayLike) -> str:
        ids = np.asarray(ids)
        return ids[ids < 256].astype(np.uint8).tobytes().decode(errors="replace")

    def save(self, folder: str | os.PathLike[str]) -> None:
        import tokenizers

        # A byte-level vocabulary spells printable bytes as themselves, and others from U+0100.
        alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
        stand_ins = (char for char in alphabet if ord(char) > 255)
        vocab = {chr(b) if chr(b) in alphabet else next(stand_ins): b for b in range(256)}
        inner = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, []))
        inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(False, use_regex=False)
        inner.decoder = tokenizers.decoders.ByteLevel()
        inner.add_special_tokens([_EOS_NAMES[0], _MASK_NAMES[0]])
        _save(inner, self, Path(folder))


class _HFTokenizer:
    def __init__(self, name: str, main: Path | None, config_file: Path | None) -> None:
        import tokenizers  # The byte tokenizer does without it.

        if main is None or not main.is_file():
            raise DataError(f"The tokenizer {name} has no tokenizer.json.")
        try:
            self._inner = tokenizers.Tokenizer.from_str(main.read_text("utf-8-sig"))
            config: dict[str, Any] = {}
            if config_file and config_file.is_file():
                config.update(json.loads(config_file.read_bytes()))
        except Exception as error:  # `tokenizers` raises nothing narrower.
            raise DataError(f"{name} is not a Hugging Face tokenizer: {error}") from error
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
        vocab = self._inner.get_vocab()
        self.vocab_size: int = max(vocab.values()) + 1
        # By behaviour, because the same tokenizer is spelled differently each time it is saved.
        traits = [sorted(vocab.items()), self.eos_id, self.mask_id, self.encode(_PROBE).tolist()]
        self.fingerprint = hashlib.sha256(json.dumps(traits).encode()).hexdigest()[:16]

    def encode(self, text: str) -> np.ndarray:
        # The batch call releases the GIL, so readers tokenize side by side.
        (encoding,) = self._inner.encode_batch_fast([text], add_special_tokens=False)
        return np.array(encoding.ids, np.int32)

    def decode(self, ids: ArrayLike) -> str:
        return self._inner.decode(np.asarray(ids).tolist())

    def save(self, folder: str | os.PathLike[str]) -> None:
        _save(self._inner, self, Path(folder))

    def _special(self, named: str | dict[str, str] | None, usual: tuple[str, ...]) -> int | None:
        """The id of the token that the config names, or else of a special one with a usual name."""
        if named:
            return self._inner.token_to_id(named["content"] if isinstance(named, dict) else named)
        added = self._inner.get_added_tokens_decoder().items()
        special = {token.content: id_ for id_, token in added if token.special}
        return next((special[name] for name in usual if name in special), None)


def _save(inner: Any, tokenizer: Tokenizer, folder: Path) -> None:
    special = {"bos": tokenizer.eos_id, "eos": tokenizer.eos_id, "mask": tokenizer.mask_id}
    config = {f"{k}_token": inner.id_to_token(id_) for k, id_ in special.items() if id_ is not None}
    config["tokenizer_class"] = "PreTrainedTokenizerFast"
    folder.mkdir(parents=True, exist_ok=True)
    inner.save(str(folder / "tokenizer.json"))
    (folder / _CONFIG).write_text(json.dumps(config, indent=2))


def _download(model: str, file: str) -> Path | None:
    """The model's file from the Hub or its cache, or None if the model has no such file."""
    import httpx2
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    try:
        return Path(hf_hub_download(model, file))
    except (OSError, httpx2.HTTPError, errors.HFValidationError) as error:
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
