"""What a model is asked to predict: from a row to a document, and from a sequence to an example.

An objective is a class that fits ``Objective``, and its name in ``OBJECTIVES``.
"""

import dataclasses
import zlib
from collections.abc import Callable
from typing import Protocol

import numpy as np

from muon_optax._common.errors import DataError
from muon_optax.data.formats.columns import Columns
from muon_optax.data.formats.reader import Row
from muon_optax.data.stream.state import State
from muon_optax.data.tokens.grain_adapter import Arrays
from muon_optax.data.tokens.tokenizer import Tokenizer

_USUAL_COLUMNS = ("text", "input_ids", "tokens", "content")


@dataclasses.dataclass(frozen=True)
class Holdout:
    """One side of the split that sets a ``share`` of documents aside, by their checksums."""

    share: float = 0.0
    held_out: bool = False

    def keeps(self, content: bytes) -> bool:
        return (zlib.crc32(content) < self.share * 2**32) == self.held_out


class Objective(Protocol):
    """The two ends of the pipeline. Packing, shuffling and mixing lie between, and fit them all.

    Attributes:
        features: The arrays of a document, one entry a token. A packed sequence has each of
            them, and with it ``{name}_segment_ids`` and ``{name}_positions``.
    """

    features: tuple[str, ...]

    def columns(self, column: str | None) -> Columns:
        """What to read of a source whose ``column`` option is this."""

    def document(self, row: Row, holdout: Holdout) -> Arrays | None:
        """The row's features, or None if it is on the other side of the holdout."""

    def example(self, packed: Arrays, key: tuple[int, ...]) -> Arrays:
        """A row of a batch. Only ``key`` decides anything random."""

    def settings(self) -> State:
        """What a saved position depends on."""


@dataclasses.dataclass(frozen=True)
class ObjectiveOptions:
    """All that ``token_batches`` is told about objectives. Each takes what it needs."""

    tokenizer: Tokenizer
    tokenizer_name: str
    mask_rate: float


class Causal:
    """Each token is predicted from those before it in its document.

    A document is ``{"pairs": [n, 2]}``: each token beside the one before it, beginning and ending
    with the end-of-document token. Pairing before packing means that a token at the edge of a
    sequence is still a target, and never of another document's token.
    """

    features: tuple[str, ...] = ("pairs",)

    def __init__(self, options: ObjectiveOptions) -> None:
        self.tokenizer = options.tokenizer

    def columns(self, column: str | None) -> Columns:
        return Columns((column,)) if column else Columns(_USUAL_COLUMNS, any_one=True)

    def document(self, row: Row, holdout: Holdout) -> Arrays | None:
        ((column, value),) = row.items()
        ids = None if isinstance(value, str) else self._checked_ids(column, value)
        try:
            content = value.encode() if ids is None else ids.astype("<i4").tobytes()
        except UnicodeEncodeError as error:
            raise DataError(
                f"the text holds half of a surrogate pair, {value[error.start]!r}. Remove it."
            ) from error
        if not holdout.keeps(content):
            return None
        if ids is None:
            ids = self.tokenizer.encode(value)
        elif ids[-1] == self.tokenizer.eos_id:
            ids = ids[:-1]
        pairs = np.empty((len(ids) + 1, 2), np.int32)
        pairs[1:, 0] = pairs[:-1, 1] = ids
        pairs[0, 0] = pairs[-1, 1] = self.tokenizer.eos_id
        return {"pairs": pairs}

    def example(self, packed: Arrays, key: tuple[int, ...]) -> Arrays:
        inputs, targets = packed["pairs"].T
        return _example(packed, inputs, targets, packed["pairs_segment_ids"] > 0)

    def settings(self) -> State:
        return {"mask_rate": None}

    def _checked_ids(self, column: str, value: object) -> np.ndarray:
        if not isinstance(value, list) or set(map(type, value)) != {int}:
            raise DataError(
                f"column {column!r} must hold text or a list of token ids, not {value!r:.60}."
            )
        low, high = min(value), max(value)
        if low < 0 or high >= self.tokenizer.vocab_size:
            raise DataError(
                f"token id {low if low < 0 else high} is outside the tokenizer's vocabulary of "
                f"{self.tokenizer.vocab_size}. Set the tokenizer that made column {column!r}."
            )
        return np.array(value, np.int32)


class Masked(Causal):
    """BERT's corruption: of the chosen tokens, 80% are masked, 10% replaced and 10% kept.

    Padding and document ends are never chosen.
    """

    def __init__(self, options: ObjectiveOptions) -> None:
        super().__init__(options)
        if options.tokenizer.mask_id is None:
            raise DataError(
                "The masked objective needs a mask token, and the tokenizer "
                f"{options.tokenizer_name} has none. Use one that has, such as BERT's."
            )
        self._rate, self._mask_id = options.mask_rate, options.tokenizer.mask_id

    def example(self, packed: Arrays, key: tuple[int, ...]) -> Arrays:
        targets = packed["pairs"][:, 1]
        # Raw bits, because NumPy promises a stable stream only for its bit generators.
        bits = np.random.PCG64(key).random_raw((3, len(targets)))
        choose, how, replacement = (bits >> 11) / 2**53
        content = (packed["pairs_segment_ids"] > 0) & (targets != self.tokenizer.eos_id)
        chosen = (choose < self._rate) & content
        inputs = np.where(chosen & (how < 0.9), replacement * self.tokenizer.vocab_size, targets)
        inputs = np.where(chosen & (how < 0.8), self._mask_id, inputs)
        return _example(packed, inputs.astype(np.int32), targets, chosen)

    def settings(self) -> State:
        return {"mask_rate": self._rate}


OBJECTIVES: dict[str, Callable[[ObjectiveOptions], Objective]] = {
    "causal": Causal,
    "masked": Masked,
}


def _example(packed: Arrays, inputs: np.ndarray, targets: np.ndarray, scored: np.ndarray) -> Arrays:
    return {
        "inputs": inputs,
        "targets": targets,
        "weights": scored.astype(np.float32),
        "segment_ids": packed["pairs_segment_ids"],
        "positions": packed["pairs_positions"],
    }
