"""One reader's sequences from one source: read, tokenize, pack and shuffle, epoch after epoch."""

import dataclasses
import functools
import logging
import threading
from collections.abc import Sequence

import grain

from muon_optax._common.errors import DataError
from muon_optax.data.files.catalog import Catalog
from muon_optax.data.formats.columns import Columns
from muon_optax.data.stream.rows import Pass, RowIterator
from muon_optax.data.stream.shares import deal, shuffled
from muon_optax.data.stream.state import State
from muon_optax.data.tokens.grain_adapter import Arrays, fitted, pack_and_shuffle
from muon_optax.data.tokens.objectives import Holdout, Objective

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Packing:
    """What decides one source's sequences. ``window`` counts one reader's sequences."""

    catalog: Catalog
    columns: Columns
    objective: Objective
    holdout: Holdout
    seq_len: int
    window: int
    key: tuple[int, ...]
    repeat: bool


class SequenceIterator(grain.DatasetIterator[Arrays]):
    """Packed sequences. An epoch holds each of the reader's tokens once, and pads only its last.

    Nothing is read before the first ``next``, so a resume happens in the prefetching thread.
    """

    def __init__(self, packing: Packing, reader: int, readers: int, stop: threading.Event) -> None:
        super().__init__()
        self._packing, self._reader, self._readers, self._stop = packing, reader, readers, stop
        # `borrowing` marks a reader whose own share is empty, and which reads everything instead.
        self._state: State = {"epoch": 0, "borrowing": False, "skipped": 0, "within": None}
        self._skipped_before = 0
        self._open: tuple[RowIterator, grain.DatasetIterator[Arrays]] | None = None

    def __next__(self) -> Arrays:
        while True:
            fresh = self._open is None and self._state["within"] is None
            rows, sequences = self._open = self._open or self._open_epoch()
            sequence = next(sequences, None)
            self._state["skipped"] = self._skipped_before + rows.skipped
            if sequence is not None:
                return sequence
            if not self._packing.repeat:
                raise StopIteration
            if fresh:
                self._borrow()
            self._state.update(epoch=self._state["epoch"] + 1, within=None)
            self._open = None

    def get_state(self) -> State:
        return self._state | ({"within": self._open[1].get_state()} if self._open else {})

    def set_state(self, state: State) -> None:
        self._state, self._open = state | {"within": None}, None
        if state["within"] is not None:
            _, fresh = self._open_epoch()
            self._state["within"] = fitted(state["within"], fresh.get_state(), "packer")

    def close(self) -> None:
        self._open = None
        super().close()

    def _borrow(self) -> None:
        name = self._packing.catalog.name
        if self._state["borrowing"] or self._readers == 1:
            held = ", once some are held out" if self._packing.holdout.share else ""
            raise DataError(f"{name} has no documents to train on{held}.")
        _log.warning("%s has no documents for reader %d, which reads all.", name, self._reader)
        self._state["borrowing"] = True

    def _open_epoch(self) -> tuple[RowIterator, grain.DatasetIterator[Arrays]]:
        packing, epoch = self._packing, self._state["epoch"]
        key = (*packing.key, self._reader, epoch)
        sizes = [file.size for file in packing.catalog.files]
        part = () if self._state["borrowing"] else (self._reader, self._readers)
        shares = shuffled(deal(sizes, *part), *key)
        document = functools.partial(packing.objective.document, holdout=packing.holdout)
        rows = RowIterator(
            Pass(packing.catalog, shares, epoch, packing.columns, self._stop, document)
        )
        lengths = dict.fromkeys(packing.objective.features, packing.seq_len)
        sequences = pack_and_shuffle(rows, lengths, packing.window, key)
        if self._state["within"] is not None:
            sequences.set_state(self._state["within"])
        self._skipped_before = self._state["skipped"] - rows.skipped
        return rows, sequences


class RoundRobin(grain.DatasetIterator[Arrays]):
    """Takes from each iterator in turn until all have ended. Grain's mix stops at the first."""

    def __init__(self, parents: Sequence[grain.DatasetIterator[Arrays]]) -> None:
        super().__init__(parents)
        self._index = 0

    def __next__(self) -> Arrays:
        for _ in self._parents:
            parent = self._parents[self._index % len(self._parents)]
            self._index += 1
            if (sequence := next(parent, None)) is not None:
                return sequence
        raise StopIteration

    def get_state(self) -> State:
        return {"parents": [parent.get_state() for parent in self._parents], "index": self._index}

    def set_state(self, state: State) -> None:
        for parent, saved in zip(self._parents, state["parents"], strict=True):
            parent.set_state(saved)
        self._index = state["index"]
