"""Where a step's metrics go: `metrics.jsonl` and, on request, TensorBoard."""

import json
import logging
import math
import os
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from muon_optax._common.errors import TrainError

logger = logging.getLogger(__name__)

Row = dict[str, Any]


def parse_rows(lines: Iterable[bytes], file: object) -> Iterator[Row]:
    """The rows of a metrics file, less a last line that a kill or a full disk cut short."""
    for number, line in enumerate(lines, 1):
        if not line.endswith(b"\n"):
            return
        try:
            row = json.loads(line)
            int(row["step"])
        except (ValueError, KeyError, TypeError):
            raise TrainError(
                f"{file}, line {number}: not a JSON object with a step; mend or delete the line"
            ) from None
        yield row


class JsonLines:
    """Appends a line a step, after dropping those beyond `start`, which will be run again."""

    def __init__(self, path: Path, start: int) -> None:
        if start == 0 and path.exists() and path.stat().st_size:
            aside = path.replace(path.with_suffix(".previous.jsonl"))
            logger.warning("there is no checkpoint to resume; the old metrics are now in %s", aside)
        self._path = path
        self._file = path.open("a+b", buffering=0)
        lines = path.read_bytes().splitlines(keepends=True)
        kept = 0
        for line, row in zip(lines, parse_rows(lines, path), strict=False):
            if row["step"] <= start:
                kept += len(line)
            if row["step"] >= start:  # What follows may be anything, after a power cut.
                break
        self._file.truncate(kept)

    def write(self, row: Row) -> None:
        # JSON has no NaN or infinity.
        plain = {name: value if math.isfinite(value) else None for name, value in row.items()}
        line = json.dumps(plain).encode() + b"\n"
        try:
            while line:
                line = line[self._file.write(line) :]
        except OSError as error:
            raise TrainError(
                f"cannot write {self._path}: {error.strerror}. The checkpoints are intact: "
                "mend the cause and run the same command again"
            ) from error

    def flush(self) -> None:
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()


class TensorBoard:
    """Writes each metric as a scalar, and hides what an earlier attempt wrote beyond `start`."""

    def __init__(self, folder: Path, start: int) -> None:
        try:
            from tensorboard.compat.proto import event_pb2
            from tensorboard.summary.writer.event_file_writer import EventFileWriter
        except ImportError as error:
            raise TrainError("tensorboard = true needs `pip install tensorboard`") from error
        self._event = event_pb2.Event
        self._writer = EventFileWriter(str(folder))
        restart = event_pb2.SessionLog(status=event_pb2.SessionLog.START)
        self._add(start + 1, session_log=restart)

    def write(self, row: Row) -> None:
        values = [{"tag": name, "simple_value": x} for name, x in row.items() if name != "step"]
        self._add(row["step"], summary={"value": values})

    def flush(self) -> None:
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()

    def _add(self, step: int, **content: Any) -> None:
        self._writer.add_event(self._event(wall_time=time.time(), step=step, **content))
