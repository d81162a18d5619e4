"""From a source to the fixed list of files that it means."""

import contextlib
import dataclasses
import hashlib
import os
import posixpath
import re
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from muon_optax._common.errors import DataError
from muon_optax.data.files.local import LocalFolder
from muon_optax.data.files.retry import RetryPolicy
from muon_optax.data.files.store import DataFile, Store, excluded, find_all, is_glob, split_glob
from muon_optax.data.formats.reader import (
    READERS,
    FileFormat,
    OpenFile,
    Reader,
    is_companion,
    kind_of,
)
from muon_optax.data.recipe import Source

_HUB_PREFIX = "hf://datasets/"
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


@dataclasses.dataclass(frozen=True)
class Catalog:
    """A source's files in reading order. ``identity`` tells them from any other data."""

    name: str
    store: Store
    files: tuple[DataFile, ...]
    format: FileFormat
    identity: dict[str, Any]

    def describe(self) -> dict[str, Any]:
        """A copy of the identity, for a state."""
        return {**self.identity, "format": self.identity["format"].copy()}

    def kind(self, file: DataFile) -> str:
        kind = self.format.kind or kind_of(file.name)
        assert kind is not None, "a catalog holds only files of a known format"
        return kind

    @contextlib.contextmanager
    def open(self, file: DataFile, stop: threading.Event) -> Iterator[Reader]:
        """The reader of one of the files. Setting ``stop`` makes it give up any wait."""
        with contextlib.ExitStack() as resources:
            yield READERS[self.kind(file)](self._opened(file, stop, resources), resources)

    def _opened(
        self, file: DataFile, stop: threading.Event, resources: contextlib.ExitStack
    ) -> OpenFile:
        def sibling(suffix: str) -> OpenFile | None:
            name = posixpath.splitext(file.name)[0] + suffix
            beside = self.store.list(posixpath.dirname(name), deep=False)
            found = next((other for other in beside if other.name == name), None)
            return found and self._opened(found, stop, resources)

        stream = resources.enter_context(self.store.open(file, stop))
        return OpenFile(self.store.locate(file.name), file.size, stream, self.format, sibling)


class Resolver:
    """Lists a source once, on first use, so that all its iterators read the same commit."""

    def __init__(self, source: Source, retry: RetryPolicy) -> None:
        self._source, self._retry = source, retry
        self._repo = _hub_id(source.name) if len(source.paths) == 1 else None
        self._catalog: Catalog | None = None
        if self._repo is None:
            self._catalog = _local_catalog(source)  # A missing file is reported at once.

    def catalog(self) -> Catalog:
        if self._catalog is None:
            self._catalog = self._hub_catalog(self._source.revision or "main")
        return self._catalog

    def catalog_for(self, identity: Any) -> Catalog:
        """The catalog at the commit of a saved identity, if that is of this repository."""
        saved = identity if isinstance(identity, dict) else {}
        commit = saved.get("commit")
        if not isinstance(commit, str) or saved.get("dataset") != self._repo:
            return self.catalog()
        if self._catalog is None or self._catalog.identity["commit"] != commit:
            return self._hub_catalog(commit)
        return self._catalog

    def _hub_catalog(self, revision: str) -> Catalog:
        from muon_optax.data.files.hub import HubRepo  # Local data needs no HTTP client.

        assert self._repo is not None
        repo = HubRepo(self._repo, revision, self._retry).pinned()
        where = {"dataset": self._repo, "revision": self._source.revision, "commit": repo.revision}
        return _catalog(self._source, repo, *_select(repo, self._source), where)


def _hub_id(path: str) -> str | None:
    """The repository that ``path`` names, or None if it is meant as a local path."""
    if path.startswith(_HUB_PREFIX) and _HUB_ID.fullmatch(path.removeprefix(_HUB_PREFIX)):
        return path.removeprefix(_HUB_PREFIX)
    if "://" in path:
        raise DataError(f"Cannot read {path}: give a local path, or a Hub id like org/name.")
    # A slip in a local path should not end in minutes of retries on a machine with no network.
    is_local = not _HUB_ID.fullmatch(path) or kind_of(path) or os.path.isdir(path.split("/")[0])
    return None if is_local else path


def _local_catalog(source: Source) -> Catalog:
    if source.revision is not None:
        raise DataError(f"{source.name} is local, so it has no revision.")
    parts = [_local_files(dataclasses.replace(source, path=path)) for path in source.paths]
    if len({format for _, _, format in parts}) > 1:
        raise DataError(
            f"The folders of {source.name} ask for different formats. Mix them instead."
        )
    root = Path(os.path.commonpath([store.root for store, _, _ in parts]))
    files = [
        DataFile(posixpath.normpath((store.root.relative_to(root) / name).as_posix()), size)
        for store, found, _ in parts
        for name, size in found
    ]
    catalog = _catalog(source, LocalFolder(root), files, parts[0][2], {})
    catalog.identity["content"] = _sample_content(catalog)
    return catalog


def _local_files(source: Source) -> tuple[LocalFolder, list[DataFile], FileFormat]:
    """What one local path means."""
    given = Path(os.path.expanduser(source.name))
    path = given.absolute()
    if path.is_dir():
        store = LocalFolder(path, source.exclude)
        return store, *_select(store, source)
    if path.is_file():
        store, files = LocalFolder(path.parent), [DataFile(path.name, path.stat().st_size)]
    elif path.exists():
        raise DataError(f"{source.name} cannot be read twice. Save its content to a file.")
    elif is_glob(source.name):
        folder, pattern = split_glob(given.as_posix())
        store = LocalFolder(Path(folder).absolute(), source.exclude)
        files = find_all(store, [pattern])
    else:
        raise DataError(
            f"{source.name} does not exist. If it is on the Hub, give {_HUB_PREFIX}org/name alone."
        )
    if source.config or source.data_files or source.split != "train":
        raise DataError(
            f"{source.name} already names its files, so config, split and data_files do not "
            "apply. Leave them out, or give a folder."
        )
    return store, files, source.format


def _select(store: Store, source: Source) -> tuple[list[DataFile], FileFormat]:
    if source.data_files is None:
        from muon_optax.data.files.splits import split_files  # Importing datasets takes seconds.

        return split_files(store, source)
    if source.config or source.split != "train":
        raise DataError(f"{source.name}: data_files replaces config and split. Give only one kind.")
    patterns = [source.data_files] if isinstance(source.data_files, str) else source.data_files
    return find_all(store, patterns), source.format


def _catalog(
    source: Source, store: Store, files: list[DataFile], format: FileFormat, where: dict[str, Any]
) -> Catalog:
    kept = tuple(
        file
        for file in dict.fromkeys(files)
        if not excluded(file.name, source.exclude) and not is_companion(file.name)
    )
    unknown = [] if format.kind else [file.name for file in kept if not kind_of(file.name)]
    if unknown or not kept:
        problem = (
            f"The format of {store.locate(unknown[0])} is not known"
            if unknown
            else f"{source.name} has no data files"
        )
        known = ", ".join(f".{reader.suffixes[0]}" for reader in READERS.values())
        raise DataError(
            f"{problem}. Names must end in one of {known}, with or without .gz, .zst or .bz2; "
            'for others set format.kind, such as "text".'
        )
    listing = "".join(f"{name}\0{size}\0" for name, size in kept).encode(errors="surrogateescape")
    identity = where | {
        "files": f"{len(kept)} of {sum(file.size for file in kept)} bytes",
        "names": hashlib.sha256(listing).hexdigest()[:16],
        "format": {k: v for k, v in vars(format).items() if v != getattr(FileFormat, k)},
    }
    return Catalog(source.name, store, kept, format, identity)


def _sample_content(catalog: Catalog, files: int = 64, edge: int = 2**16) -> str:
    """A digest of both ends of some files. Paths are left out, so the data may be moved."""
    digest = hashlib.sha256()
    for file in catalog.files[:: -(-len(catalog.files) // files)]:
        with catalog.store.open(file, threading.Event()) as stream:
            digest.update(stream.read(edge))
            stream.seek(max(file.size - edge, edge))
            digest.update(stream.read(edge))
    return digest.hexdigest()[:16]
