"""One pass over a reader's share of the files, with a cursor that survives any error."""

import dataclasses
import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import grain
import numpy as np

from muon_optax._common.errors import DataError, StateError
from muon_optax.data.files.catalog import Catalog
from muon_optax.data.files.retry import Stopped
from muon_optax.data.formats.columns import Columns, select
from muon_optax.data.formats.compression import DAMAGE
from muon_optax.data.formats.reader import BadRow, Reader, Records, Row
from muon_optax.data.stream.shares import WHOLE, Share
from muon_optax.data.stream.state import State, check_counts

_log = logging.getLogger(__name__)


@dataclasses.dataclass
class _Cursor:
    shard: int = 0  # Which of the shares is being read.
    row: int = 0  # The number, in that file, of the last row dealt with.
    seen: int = 0  # How many rows of that file had content, other readers' included.
    skipped: int = 0  # How many rows of this pass had none.
    bad: int = 0  # How many were left out at the cost of the budget.


@dataclasses.dataclass(frozen=True)
class Pass:
    """An epoch's reading of ``shares``, in order, which gives up once ``stop`` is set.

    ``convert`` turns a row into what is yielded, or into None to drop it. A ``DataError``
    that it raises makes the row a bad one.
    """

    catalog: Catalog
    shares: Sequence[Share]
    epoch: int
    columns: Columns | None
    stop: threading.Event
    convert: Callable[[Row], Any] | None = None

    def read(self, cursor: _Cursor) -> Iterator[Any]:
        """Reads on from ``cursor``, and moves it past a row only once that row has succeeded."""
        shares, store = self.shares, self.catalog.store
        while cursor.shard < len(shares):
            share = shares[cursor.shard]
            data = self.catalog.files[share.file]
            with self.catalog.open(data, self.stop) as reader:
                yield from self._deliver(cursor, reader, *self._records(cursor, reader, share))
            # Opening checks the size: a file cut while it was read would only have ended early.
            store.open(data, self.stop).close()
            # Among files that are one document each, such as source code, empty ones are usual.
            if cursor.row == 0 and share.whole and self.catalog.format.sample_by != "document":
                self._report(f"{reader.file.name} has no rows.")
            cursor.shard, cursor.row, cursor.seen = cursor.shard + 1, 0, 0
            if cursor.shard == len(shares) and cursor.skipped:
                self._report(f"Skipped {cursor.skipped} empty rows of {self.catalog.name}.")

    def _report(self, message: str) -> None:
        if self.epoch == 0:  # Later epochs would only say it again.
            _log.warning("%s", message)

    def _records(self, cursor: _Cursor, reader: Reader, share: Share) -> tuple[Records, Share]:
        """The wanted columns of the rows after the cursor, and this reader's share of those."""
        after, last, name = cursor.row, None, reader.file.name
        if (rows := reader.divisible_rows(share.readers)) is not None:
            after, last = max(after, rows * share.start // WHOLE), rows * share.end // WHOLE
            share = Share(share.file)

        def read(after: int, columns: list[str] | None = None) -> Records:
            records = reader.rows(after, last, columns)
            return self._as_formerly(records) if self.catalog.rules == 1 else records

        if self.columns is None:
            return read(after), share
        if (schema := reader.schema()) is None:
            bad_rows = self.catalog.max_bad_rows * share.readers
            # Columns are always chosen from the top, so that a resumed reader chooses the same.
            spelling, records = self.columns.sniff(read(0), name, bad_rows)
            return select(read(after) if after or not records else records, spelling), share
        try:
            spelling = self.columns.match(schema, name)
        except DataError:
            if next(reader.rows(0, None, None), None):
                raise
            return iter(()), share  # An empty shard is often written with no columns.
        return select(read(after, list(spelling.values())), spelling), share

    def _as_formerly(self, records: Records) -> Records:
        for number, row in records:
            if isinstance(row, BadRow) and row.formerly is not None:
                self.catalog.warn_once(f"{row.error} It is kept, as it was when this run began.")
                row = row.formerly
            yield number, row

    def _deliver(
        self, cursor: _Cursor, reader: Reader, records: Records, share: Share
    ) -> Iterator[Any]:
        """A bad row takes its turn like any other, so that exactly one reader answers for it."""
        file, unit = reader.file, reader.unit
        convert, whole, stopped = self.convert, share.whole, self.stop.is_set
        for number, row in records:
            if stopped():
                raise Stopped
            value = None
            if isinstance(row, BadRow):
                if share.holds(cursor.seen) or not (row.harmless or self.catalog.max_bad_rows):
                    self._skip(cursor, row)
            elif _is_empty(row):
                cursor.row = number
                if share.start == 0:  # Of the readers that all see this row, one counts it.
                    cursor.skipped += 1
                    if cursor.skipped == 1:
                        self._report(f"{file.name}, {unit} {number}: skipping empty rows.")
                continue
            elif whole or share.holds(cursor.seen):
                try:
                    value = convert(row) if convert else row
                except DataError as error:
                    self._skip(cursor, BadRow(file.error(number, str(error), unit)))
            cursor.row, cursor.seen = number, cursor.seen + 1
            if value is not None:
                given = [value]
                del row, value  # Each of many readers may pause at a long document.
                yield given.pop()

    def _skip(self, cursor: _Cursor, row: BadRow) -> None:
        if not row.harmless:
            if cursor.bad >= self.catalog.max_bad_rows:
                raise row.over_budget()
            cursor.bad += 1
        self.catalog.warn_once(f"{row.error} It is left out.")


class RowIterator(grain.DatasetIterator[Any]):
    """The rows of a pass. Those with no content are left out and counted."""

    def __init__(self, reading: Pass) -> None:
        super().__init__()
        self.reading, self._cursor = reading, _Cursor()
        self._rows: Iterator[Any] | None = None
        self._ended = False

    @property
    def skipped(self) -> int:
        return self._cursor.skipped

    @property
    def bad(self) -> int:
        return self._cursor.bad

    def __next__(self) -> Any:
        if self._rows is None:
            if self._ended:
                raise ValueError("The iterator is closed.")
            self._rows = self.reading.read(self._cursor)
        try:
            return next(self._rows)
        except BaseException as error:
            # A generator that raised is finished, and would look like the end of the data.
            self._rows = None
            if isinstance(error, DAMAGE):
                catalog = self.reading.catalog
                file = catalog.files[self.reading.shares[self._cursor.shard].file]
                raise DataError(
                    f"{catalog.store.locate(file.name)} is damaged, or is not "
                    f"{catalog.kind(file)}: {str(error).strip()}"
                ) from error
            raise

    def get_state(self) -> State:
        state = vars(self._cursor).copy()
        if not state["bad"]:  # Version 1 had no such count, and its cursors stay valid.
            del state["bad"]
        return state

    def set_state(self, state: State) -> None:
        cursor = _Cursor(*check_counts({"bad": 0, **state}, *vars(self._cursor)))
        if cursor.shard > len(self.reading.shares):
            raise StateError("The state is damaged: it is past the last file of the data.")
        self._cursor, self._rows = cursor, None

    def close(self) -> None:
        self._rows, self._ended = None, True
        super().close()


def _is_empty(row: Row) -> bool:
    for value in row.values():
        if type(value) is str:
            if value and not value.isspace():
                return False
        elif isinstance(value, list | np.ndarray):
            if len(value):
                return False
        elif value is not None:
            return False
    return True
