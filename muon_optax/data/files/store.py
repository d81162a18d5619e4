"""What a local folder and a Hub repository have in common, and globs over either."""

import functools
import re
import threading
from collections.abc import Iterable, Sequence
from typing import BinaryIO, NamedTuple, Protocol

from fsspec.utils import glob_translate

from muon_optax._common.errors import DataError


class DataFile(NamedTuple):
    """A file by its ``/``-separated path inside a store, and its size in bytes."""

    name: str
    size: int


class Store(Protocol):
    """A tree of files. Setting ``stop`` makes a call that is waiting raise ``Stopped``."""

    def list(self, folder: str, deep: bool) -> Iterable[DataFile]:
        """The files in ``folder``, and below it if ``deep``; none if it does not exist."""

    def open(self, file: DataFile, stop: threading.Event) -> BinaryIO:
        """A seekable stream of the file's bytes."""

    def locate(self, name: str) -> str:
        """The file's name as a message should show it."""


def is_glob(pattern: str) -> bool:
    return any(mark in pattern for mark in "*?[")


def split_glob(pattern: str) -> tuple[str, str]:
    """Cuts a pattern into the folder that it starts from and the rest."""
    parts = pattern.split("/")
    fixed = next((i for i, part in enumerate(parts) if is_glob(part)), len(parts) - 1)
    root = "/" if pattern.startswith("/") else ""
    return "/".join(parts[:fixed]) or root, "/".join(parts[fixed:])


def matching(files: Iterable[DataFile], pattern: str) -> list[DataFile]:
    """The files that match. Wildcards pass over hidden names, unless they spell such a name."""
    regex, (folder, rest) = _regex(pattern), split_glob(pattern)
    return [
        file
        for file in files
        if file.name == pattern
        or (regex.match(file.name) and (_hidden(rest) or not _hidden(file.name[len(folder) :])))
    ]


def find_all(store: Store, patterns: Sequence[str]) -> list[DataFile]:
    """The files of each pattern in turn, listing only the part of the store that can match."""
    files = []
    for pattern in (pattern.removeprefix("./") for pattern in patterns):
        folder, rest = split_glob(pattern)
        found = matching(store.list(folder, deep="/" in rest or "**" in rest), pattern)
        if not found:
            raise DataError(f"No file matches {store.locate(pattern)}.")
        files += sorted(found)
    return files


def excluded(name: str, patterns: Sequence[str]) -> bool:
    """Whether a pattern matches the path or one of its folders, starting at any depth."""
    parts = name.split("/")
    runs = ["/".join(parts[i:j]) for j in range(len(parts) + 1) for i in range(j)]
    return any(any(map(_regex(pattern.strip("/")).match, runs)) for pattern in patterns)


@functools.lru_cache
def _regex(pattern: str) -> re.Pattern[str]:
    return re.compile(glob_translate(pattern))


def _hidden(name: str) -> bool:
    """Dot files, and folders such as ``__MACOSX`` and ``__pycache__``."""
    *folders, base = name.split("/")
    return base.startswith(".") or any(folder.startswith((".", "__")) for folder in folders)
