"""Parquet, which can seek to a row group and fetch single columns."""

import contextlib
import tempfile
import threading
from collections.abc import Iterator
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from muon_optax.data.formats import compression, long_rows
from muon_optax.data.formats.arrow import (
    READ_OPTIONS,
    SLICE_BYTES,
    SLICE_ROWS,
    batch_rows,
    most_bytes,
)
from muon_optax.data.formats.reader import OpenFile, Reader, Records, register

# A row group whose pages are larger than this is decoded to disk, unless it is too large for that.
_LARGE_PAGES, _LARGEST_COPY = 2**24, 2**31
_decoding = threading.Lock()


@register
class ParquetReader(Reader):
    """Row groups outside the rows asked for are never fetched."""

    kind, suffixes = "parquet", ("parquet", "pq")

    def __init__(self, file: OpenFile, resources: contextlib.ExitStack) -> None:
        super().__init__(file, resources)
        self._rows = 1  # In the next batch.
        # Without read-ahead threads, Arrow cannot call into Python while it shuts down.
        self._parquet = pq.ParquetFile(
            compression.seekable_content(file, resources),
            buffer_size=compression.FETCH_BYTES,
            pre_buffer=False,
            page_checksum_verification=True,
        )

    def schema(self) -> list[str]:
        return self._parquet.schema_arrow.names

    def divisible_rows(self, readers: int) -> int | None:
        return self._parquet.metadata.num_rows if self._parquet.num_row_groups >= readers else None

    def rows(self, after: int, last: int | None, columns: list[str] | None) -> Records:
        parquet, end = self._parquet, 0
        last = parquet.metadata.num_rows if last is None else last
        for group in range(parquet.num_row_groups):
            start, end = end, end + parquet.metadata.row_group(group).num_rows
            if start < last and end > after:
                yield from batch_rows(self.file, self._batches(group, columns), start, after, last)

    def _batches(self, group: int, columns: list[str] | None) -> Iterator[pa.RecordBatch]:
        about = self._parquet.metadata.row_group(group)
        size, pages = about.total_byte_size, 0
        if size > 4 * SLICE_BYTES:
            chunks = _chunks(about, columns)
            size = sum(chunk.total_uncompressed_size for chunk in chunks)
            pages = sum(map(_likely_page_bytes, chunks))
        # A bound by the group's mean row, for where long rows follow short ones.
        most = max(min(4 * SLICE_BYTES * about.num_rows // max(size, 1), SLICE_ROWS), 1)
        batches = self._decoded(group, columns, most)
        if pages <= _LARGE_PAGES or size >= _LARGEST_COPY:
            return batches
        long_rows.gathered(pages)
        return _through_disk(batches, self.file.name)

    def _decoded(
        self, group: int, columns: list[str] | None, most: int
    ) -> Iterator[pa.RecordBatch]:
        """Batches that are sized by the ones before: a dictionary hides the size of its rows."""
        self._rows = min(self._rows, most)
        for batch in self._parquet.iter_batches(self._rows, [group], columns, use_threads=False):
            fitting = len(batch) * SLICE_BYTES // max(most_bytes(batch), 1)
            self._rows = max(min(fitting, 4 * self._rows, most), 1)
            self._parquet.reader.set_batch_size(self._rows)
            yield batch


def _chunks(group: Any, columns: list[str] | None) -> list[Any]:
    starts = ("",) if columns is None else tuple(f"{name}." for name in columns)
    chunks = map(group.column, range(group.num_columns))
    return [chunk for chunk in chunks if f"{chunk.path_in_schema}.".startswith(starts)]


def _likely_page_bytes(chunk: Any) -> int:
    """Arrow's writer may put 1,024 values in a page, however long they are."""
    return chunk.total_uncompressed_size * 1024 // max(chunk.num_values, 1024)


def _through_disk(batches: Iterator[pa.RecordBatch], name: str) -> Iterator[pa.RecordBatch]:
    """A decoder holds whole pages, several times over. So readers take turns to use one."""
    sizes, room = [], _LARGEST_COPY
    with tempfile.TemporaryFile() as copy:
        with contextlib.ExitStack() as turn:
            if _decoding.acquire(timeout=60):  # Whoever has the turn may be waiting out an outage.
                turn.callback(_decoding.release)
            for batch in batches:
                sizes.append((_append(copy, batch, name), size := most_bytes(batch)))
                if (room := room - size) < 0:  # A dictionary hid the group's size.
                    break
            batch = None
            long_rows.return_memory()
        copy.seek(0)
        for stored, size in sizes:
            long_rows.gathered(size)
            yield pa.ipc.open_stream(copy.read(stored), options=READ_OPTIONS).read_next_batch()
    yield from batches


def _append(copy: IO[bytes], batch: pa.RecordBatch, name: str) -> int:
    out, options = (
        pa.BufferOutputStream(),
        pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False),
    )
    with pa.ipc.new_stream(out, batch.schema, options=options) as writer:
        writer.write_batch(batch)
    compression.write_temporary(copy, data := out.getvalue(), name)
    return len(data)
