"""Arrow's stream and file formats, and the way from any Arrow batches to rows."""

from collections.abc import Iterable

import pyarrow as pa

from muon_optax.data.formats import decoding
from muon_optax.data.formats.reader import OpenFile, Reader, Records, register


@register
class ArrowReader(Reader):
    kind, suffixes = "arrow", ("arrow",)

    def rows(self, after: int, last: int | None, columns: list[str] | None) -> Records:
        stream = decoding.seekable_content(self.file, self.resources)
        # The file format is a stream behind eight bytes of magic.
        stream.seek(8 if stream.read(6) == b"ARROW1" else 0)
        yield from batch_rows(self.file, pa.ipc.open_stream(stream), 0, after, 2**63)


def batch_rows(
    file: OpenFile, batches: Iterable[pa.RecordBatch], start: int, after: int, last: int
) -> Records:
    """Rows ``after + 1`` to ``last`` of a file, from batches that follow its row ``start``."""
    for batch in batches:
        first = max(start, after)
        wanted = batch.slice(first - start, max(min(start + len(batch), last) - first, 0))
        if len(wanted) and wanted.nbytes > decoding.MAX_DOCUMENT:
            for i in range(len(wanted)):
                if wanted.slice(i, 1).nbytes > decoding.MAX_DOCUMENT:
                    raise decoding.too_large(file, first + i + 1, "row")
        yield from enumerate(wanted.to_pylist(), first + 1)
        if (start := start + len(batch)) >= last:
            return
