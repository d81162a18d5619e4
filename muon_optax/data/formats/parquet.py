"""Parquet, which can seek to a row group and fetch single columns."""

import contextlib

import pyarrow.parquet as pq

from muon_optax.data.formats import decoding
from muon_optax.data.formats.arrow import batch_rows
from muon_optax.data.formats.reader import OpenFile, Reader, Records, register

_BATCH_ROWS = 256


@register
class ParquetReader(Reader):
    """Row groups outside the rows asked for are never fetched."""

    kind, suffixes = "parquet", ("parquet", "pq")

    def __init__(self, file: OpenFile, resources: contextlib.ExitStack) -> None:
        super().__init__(file, resources)
        # Without read-ahead threads, Arrow cannot call into Python while it shuts down.
        self._parquet = pq.ParquetFile(
            decoding.seekable_content(file, resources),
            buffer_size=decoding.FETCH_BYTES,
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
                batches = parquet.iter_batches(_BATCH_ROWS, [group], columns, use_threads=False)
                yield from batch_rows(self.file, batches, start, after, last)
