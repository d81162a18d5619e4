"""Files on local disk."""

import dataclasses
import os
import posixpath
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from muon_optax._common.errors import DataError
from muon_optax.data.files.store import DataFile, excluded


@dataclasses.dataclass(frozen=True)
class LocalFolder:
    """A ``Store`` over a folder. Folders that match ``exclude`` are not even walked."""

    root: Path
    exclude: tuple[str, ...] = ()

    def list(self, folder: str, deep: bool) -> Iterator[DataFile]:
        return self._walk(folder, deep, ())

    def open(self, file: DataFile, stop: threading.Event, read_ahead: bool = True) -> BinaryIO:
        path = self.root / file.name
        try:
            if (size := path.stat().st_size) != file.size:
                raise DataError(
                    f"{path} changed while it was in use: it had {file.size} bytes and now has "
                    f"{size}. Put the old file back, or start afresh."
                )
            return path.open("rb")
        except OSError as error:
            raise DataError(f"Cannot open {path}: {error.strerror}.") from error

    def locate(self, name: str) -> str:
        return str(self.root / name)

    def _walk(self, folder: str, deep: bool, above: tuple[Path, ...]) -> Iterator[DataFile]:
        path = self.root / folder
        try:
            # Links are followed, except back into a folder that is being walked.
            if not path.is_dir() or any(map(path.samefile, above)):
                return
            for entry in list(os.scandir(path)):
                name = posixpath.join(folder, entry.name)
                if not entry.is_dir():
                    # A dangling link is listed, so that opening it fails and it is not lost.
                    yield DataFile(name, entry.stat().st_size if entry.is_file() else 0)
                elif deep and not excluded(name, self.exclude):
                    yield from self._walk(name, deep, (*above, path))
        except OSError as error:
            raise DataError(f"Cannot list {path}: {error.strerror}.") from error
