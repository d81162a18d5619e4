"""The Grain pipeline behind ``token_batches``: readers side by side, each filling its rows."""

import dataclasses
import functools
import json
import math
import threading
from collections.abc import Sequence
from typing import Any

import grain
import numpy as np

from muon_optax._common.errors import DataError
from muon_optax.data.files.catalog import Catalog
from muon_optax.data.recipe import Recipe, Source
from muon_optax.data.stream.state import State
from muon_optax.data.tokens.grain_adapter import Arrays, FromFactory, Prefetcher, fitted, mix
from muon_optax.data.tokens.objectives import Holdout, Objective
from muon_optax.data.tokens.placement import HostRows
from muon_optax.data.tokens.sequences import Packing, RoundRobin, SequenceIterator
from muon_optax.data.tokens.tokenizer import Tokenizer

# Keeps the random streams of different purposes apart.
_ORDER, _MASKS = range(2)
# The most tokens that are read through to fill one shuffle window with held-out ones.
_HOLDOUT_SPAN = 2**25


@dataclasses.dataclass(frozen=True)
class Pipeline:
    """Reader ``r`` of ``R`` fills the ``r``-th run of each batch, whichever host runs it.

    Evaluation has one reader, which every host runs, so all agree on the last batch unasked.
    """

    recipe: Recipe
    tokenizer: Tokenizer
    placement: HostRows
    seed: int
    evaluation: bool
    objective: Objective

    def __post_init__(self) -> None:
        if self.batch_size % self.readers:
            raise DataError(
                f"batch_size {self.batch_size} must be a multiple of the recipe's "
                f"{self.readers} readers. Change one of them."
            )

    @property
    def batch_size(self) -> int:
        return self.placement.shape[0]

    @property
    def seq_len(self) -> int:
        return self.placement.shape[1]

    @property
    def sources(self) -> Sequence[Source]:
        return (self.evaluation and self.recipe.eval) or self.recipe.train

    @property
    def readers(self) -> int:
        return 1 if self.evaluation else self.recipe.readers or math.gcd(self.batch_size, 8)

    @functools.cached_property
    def own_readers(self) -> list[int]:
        return np.unique(self.placement.rows // self._rows_each).tolist()

    @property
    def _rows_each(self) -> int:
        return self.batch_size // self.readers

    @property
    def _holdout(self) -> float:
        return 0.0 if self.recipe.eval else self.recipe.holdout

    @property
    def _held_out(self) -> bool:
        return self.evaluation and not self.recipe.eval

    @property
    def _window(self) -> int:
        tokens = self.recipe.shuffle_window
        if self._held_out:
            tokens = min(tokens, int(self._holdout * _HOLDOUT_SPAN))
        return max(tokens // (self.readers * self.seq_len), 1)

    def settings(self, catalogs: Sequence[Catalog]) -> State:
        """All that a saved position depends on. The batch size and the hosts are not part of it."""
        return {
            "sources": [
                {"data": catalog.describe(), "column": source.column, "weight": source.weight}
                for source, catalog in zip(self.sources, catalogs, strict=True)
            ],
            "tokenizer": self.tokenizer.fingerprint,
            "seq_len": self.seq_len,
            "readers": self.readers,
            "shuffle_window": self.recipe.shuffle_window,
            "holdout": self._holdout,
            "seed": self.seed,
            "evaluation": self.evaluation,
            **self.objective.settings(),
        }

    def checked_states(
        self, catalogs: Sequence[Catalog], states: Sequence[State] | None
    ) -> list[str]:
        """This host's readers' JSON states once set to ``states``, if given. Reads nothing."""
        readers = self._open(catalogs, states, threading.Event())
        return [json.dumps(reader.get_state()) for reader in readers]

    def prefetcher(self, catalogs: Sequence[Catalog], states: Sequence[State] | None) -> Prefetcher:
        """The batches that follow ``states``."""
        filled = np.arange(self.batch_size).reshape(self.readers, -1)[self.own_readers].ravel()
        wanted = np.searchsorted(filled, self.placement.rows)

        def assemble(parts: Sequence[Arrays]) -> dict[str, Any]:
            whole = {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}
            return {key: self.placement.put(rows[wanted]) for key, rows in whole.items()}

        # A window is refilled all at once, so a window's worth of batches is kept ready.
        ahead = 2 if self.evaluation else 2 + self._window // self._rows_each
        stop = threading.Event()
        return Prefetcher(self._open(catalogs, states, stop), assemble, ahead, stop)

    def _open(
        self, catalogs: Sequence[Catalog], states: Sequence[State] | None, stop: threading.Event
    ) -> list[grain.DatasetIterator[Arrays]]:
        packings = [
            Packing(
                catalog,
                self.objective.columns(source.column),
                self.objective,
                Holdout(self._holdout, self._held_out),
                self.seq_len,
                self._window,
                key=(self.seed, _ORDER, i),
                repeat=not self.evaluation,
            )
            for i, (source, catalog) in enumerate(zip(self.sources, catalogs, strict=True))
            if self._holdout or not self._held_out  # Else all would be read, to find nothing.
        ]
        readers = [self._reader(packings, reader, stop).__iter__() for reader in self.own_readers]
        if states is not None:
            for reader, state in zip(readers, states, strict=True):
                reader.set_state(fitted(state, reader.get_state(), "reader"))
        return readers

    def _reader(
        self, packings: Sequence[Packing], reader: int, stop: threading.Event
    ) -> grain.IterDataset[Arrays]:
        def example(index: int, packed: Arrays) -> Arrays:
            return self.objective.example(packed, (self.seed, _MASKS, reader, index))

        def stack(examples: Sequence[Arrays]) -> Arrays:
            """Stacks examples, above rows of padding if evaluation has run out."""
            shape = (self._rows_each, self.seq_len)
            rows = {key: np.zeros(shape, first.dtype) for key, first in examples[0].items()}
            for key, array in rows.items():
                array[: len(examples)] = [example[key] for example in examples]
            return rows

        mixed = FromFactory(lambda: self._mix(packings, reader, stop))
        return mixed.map_with_index(example).batch(self._rows_each, batch_fn=stack)

    def _mix(
        self, packings: Sequence[Packing], reader: int, stop: threading.Event
    ) -> grain.DatasetIterator[Arrays]:
        sources = [SequenceIterator(packing, reader, self.readers, stop) for packing in packings]
        if self.evaluation:
            return RoundRobin(sources)
        # Readers start at different points of the mixing pattern, so that each batch is mixed.
        return mix(sources, [source.weight for source in self.sources], start=reader)
