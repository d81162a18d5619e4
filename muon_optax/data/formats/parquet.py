"""Parquet, which can seek to a row group and fetch single columns."""

import contextlib
from collections.abc import Iterator

import pyarrow as pa
import pyarrow.parquet as pq

from muon_optax.data.formats import compression
from muon_optax.data.formats.arrow import SLICE_BYTES, SLICE_ROWS, batch_rows
from muon_optax.data.formats.reader import OpenFile, Reader, Records, register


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
        """Batches that are sized by the ones before: a dictionary hides the size of its rows."""
        most = self._most_rows(group, columns)
        self._rows = min(self._rows, most)
        for batch in self._parquet.iter_batches(self._rows, [group], columns, use_threads=False):
            fitting = len(batch) * SLICE_BYTES // max(batch.nbytes, 1)
            self._rows = max(min(fitting, 4 * self._rows, most), 1)
            self._parquet.reader.set_batch_size(self._rows)
            yield batch

    def _most_rows(self, group: int, columns: list[str] | None) -> int:
        """A bound by the group's mean row, for where long rows follow short ones."""
        about = self._parquet.metadata.row_group(group)
        size = about.total_byte_size
        if columns is not None and size > 4 * SLICE_BYTES:
            starts = tuple(f"{name}." for name in columns)
            chunks = map(about.column, range(about.num_columns))
            wanted = (c for c in chunks if f"{c.path_in_schema}.".startswith(starts))
            size = sum(chunk.total_uncompressed_size for chunk in wanted)
        return max(min(4 * SLICE_BYTES * about.num_rows // max(size, 1), SLICE_ROWS), 1)
