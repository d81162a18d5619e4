"""All that rests on Grain's experimental stages, or on how Grain lays out its states.

When a Grain release moves either, this is the file to change.
"""

import atexit
import json
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import grain
import numpy as np

from muon_optax.data.stream.shares import shuffled
from muon_optax.data.stream.state import State

Arrays = dict[str, np.ndarray]

_DEVICE_BATCHES = 2


class FromFactory(grain.IterDataset[Any]):
    """The dataset whose iterators ``make`` returns."""

    def __init__(self, make: Callable[[], grain.DatasetIterator[Any]]) -> None:
        super().__init__()
        self._make = make

    def __iter__(self) -> grain.DatasetIterator[Any]:
        return self._make()


def pack_and_shuffle(
    documents: grain.DatasetIterator[Arrays],
    lengths: dict[str, int],
    window: int,
    key: tuple[int, ...],
) -> grain.DatasetIterator[Arrays]:
    """Documents laid end to end, cut to ``lengths``, and shuffled ``window`` at a time."""
    packed = grain.experimental.ConcatThenSplitIterDataset(
        FromFactory(lambda: documents), length_struct=lengths
    )
    # Grain's WindowShuffleIterDataset takes some 25 ms a window, however small the window is.
    windows = packed.batch(window, batch_fn=list).map_with_index(
        lambda index, sequences: shuffled(sequences, *key, index + 1)
    )
    return grain.experimental.FlatMapIterDataset(windows, _Flatten()).__iter__()


class _Flatten(grain.experimental.FlatMapTransform):
    def flat_map(self, element: Sequence[Arrays]) -> Sequence[Arrays]:
        return element


def mix(
    sources: Sequence[grain.DatasetIterator[Arrays]], weights: Sequence[float], start: int
) -> grain.DatasetIterator[Arrays]:
    """Takes from the sources by weight, from place ``start`` of the mixing pattern."""
    mixed = grain.IterDataset.mix([FromFactory(s.__iter__) for s in sources], weights).__iter__()
    mixed.set_state(mixed.get_state() | {"index": start})
    return mixed


def skipped_rows(reader_state: State) -> int:
    """How many empty rows a reader had met when its state was taken."""
    return sum(source["skipped"] for source in reader_state["parent"]["parents"])


def fitted(saved: Any, fresh: Any, name: str) -> Any:
    """A copy of an iterator's ``saved`` state, which must be laid out like a ``fresh`` one.

    Grain ignores keys that it does not know. And its packer drops a document unless the tuples
    that JSON made into lists are tuples again. Where ``fresh`` has None, anything may stand.
    """
    if isinstance(fresh, dict):
        if isinstance(saved, dict) and saved.keys() == fresh.keys():
            return {key: fitted(saved[key], fresh[key], key) for key in fresh}
    elif isinstance(fresh, list | tuple):
        if isinstance(saved, list | tuple) and len(saved) == len(fresh):
            return type(fresh)(fitted(s, f, name) for s, f in zip(saved, fresh, strict=True))
    elif fresh is None or type(saved) is type(fresh):
        return saved
    found, wanted = (sorted(x) if isinstance(x, dict) else x for x in (saved, fresh))
    raise MisfitError(f"its {name} has {found!r:.200}, where a new one has {wanted!r:.200}")


class MisfitError(Exception):
    """A saved state is not laid out like a fresh one."""


class Prefetcher:
    """Joins the readers' next parts with ``assemble``. Readers give up once ``stop`` is set."""

    def __init__(
        self,
        readers: Sequence[grain.DatasetIterator[Arrays]],
        assemble: Callable[[Sequence[Arrays]], dict[str, Any]],
        ahead: int,
        stop: threading.Event,
    ) -> None:
        prefetch = grain.experimental.ThreadPrefetchDatasetIterator
        parts = [prefetch(_StateAsJson(reader), ahead) for reader in readers]
        zipped = grain.experimental.ZipIterDataset([FromFactory(part.__iter__) for part in parts])
        self._stages = [*parts, prefetch(zipped.map(assemble).__iter__(), _DEVICE_BATCHES)]
        self._stop, self._closing = stop, threading.Lock()

    def start(self, owner: object) -> None:
        """Runs until it is closed, ``owner`` is dropped, or the process exits."""
        # A thread that is inside Arrow when the interpreter shuts down would abort the process.
        atexit.register(self.close)
        self._on_drop = weakref.finalize(owner, self._close_elsewhere)
        self._on_drop.atexit = False
        for stage in self._stages:
            stage.start_prefetch()

    def next(self) -> tuple[dict[str, Any], list[str]]:
        """A batch, and each reader's JSON state just after it, however far the threads have got."""
        return next(self._stages[-1]), self._stages[-1].get_state()["parents"]

    def close(self) -> None:
        self._stop.set()
        with self._closing:
            while self._stages:  # Dropped now, because Grain's finalizers fail during shutdown.
                self._stages.pop().close()
        self._on_drop.detach()
        atexit.unregister(self.close)

    def _close_elsewhere(self) -> None:
        """The collector may run in one of our threads, or under a lock that they wait for."""
        threading.Thread(target=self.close, name="muon-optax-close", daemon=True).start()


class _StateAsJson(grain.DatasetIterator[Arrays]):
    """Each prefetching stage deep-copies the state at each batch, which is free for a string."""

    def __next__(self) -> Arrays:
        return next(self._parent)

    def get_state(self) -> Any:
        return json.dumps(self._parent.get_state())

    def set_state(self, state: Any) -> None:
        raise NotImplementedError("A prefetcher is replaced, never moved.")
