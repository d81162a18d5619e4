"""From a source's paths to where they lead, and to the files that they mean there."""

import abc
import dataclasses
import logging
import os
import posixpath
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

from muon_optax._common.errors import DataError
from muon_optax.data.files.retry import RetryPolicy, side_by_side
from muon_optax.data.files.store import (
    DataFile,
    LocalFolder,
    Store,
    excluded,
    find_all,
    is_glob,
    is_paperwork,
    metadata_among,
    some_names,
    split_glob,
)
from muon_optax.data.formats.reader import FileFormat, is_companion, kind_of
from muon_optax.data.recipe import Source

_HUB_PREFIX = "hf://datasets/"
_HUB_ID = r"\w[\w.-]*/\w[\w.-]*"
_HUB_URL = re.compile(rf"{_HUB_PREFIX}({_HUB_ID})(?:@([^/]+))?(?:/(.*))?")
# A file's address, as a browser shows it or downloads from it.
_HUB_PAGE = re.compile(
    rf"https://(?:huggingface|hf)\.co/datasets/({_HUB_ID})/(?:blob|resolve)/([^/]+)/([^?#]+).*"
)

_log = logging.getLogger(__name__)


class Choice(NamedTuple):
    """Files in reading order. ``where`` is what a state records of a Hub repository."""

    store: Store
    files: list[DataFile]
    format: FileFormat
    where: dict[str, Any]


class Location(abc.ABC):
    """Where a source's files are. ``repo`` is set for the Hub."""

    repo: str | None = None
    is_local = False

    @abc.abstractmethod
    def choose(self, commit: str | None, first_rules: bool) -> Choice:
        """The files, at ``commit`` if given, and with ``first_rules`` as version 1 chose them."""


def location_of(source: Source, retry: RetryPolicy) -> Location:
    """Tells local paths, Hub ids and URLs apart. No request is made."""
    paths = tuple(map(_plain_path, source.paths))
    if all(map(_HUB_URL.fullmatch, paths)):
        return _Hub.from_urls(dataclasses.replace(source, path=paths), retry)
    # A slip in a local path should not end in minutes of retries on a machine with no network.
    is_id = re.fullmatch(_HUB_ID, source.name) and not kind_of(source.name)
    if is_id and not os.path.isdir(source.name.split("/")[0]):
        return _Hub(source.name, source, retry)
    if source.revision is not None:
        raise DataError(f"{source.name} is not on the Hub, so it has no revision.")
    if not any("://" in path for path in paths):
        return _Disk(dataclasses.replace(source, path=paths))
    return _Urls(source, retry)


def _plain_path(path: str) -> str:
    if page := _HUB_PAGE.fullmatch(path):
        return f"{_HUB_PREFIX}{page[1]}@{page[2]}/{unquote(page[3])}"
    return path.removeprefix("file://")


class _Hub(Location):
    def __init__(self, repo: str, source: Source, retry: RetryPolicy) -> None:
        self.repo, self._source, self._retry = repo, source, retry

    @classmethod
    def from_urls(cls, source: Source, retry: RetryPolicy) -> "_Hub":
        """``hf://datasets/org/name``, with or without ``@revision`` and a file or glob."""
        parts = [found.groups() for found in map(_HUB_URL.fullmatch, source.paths) if found]
        repo, revision, _ = parts[0]
        patterns = tuple(pattern for *_, pattern in parts if pattern)
        if len({part[:2] for part in parts}) > 1 or (revision and source.revision):
            raise DataError(f"{source.name} names several datasets or revisions. Give one.")
        if patterns:
            if len(patterns) < len(parts):
                raise DataError(f"{source.name} names a dataset and files of it. Give one kind.")
            _check_names_its_files(source)
            source = dataclasses.replace(source, data_files=patterns)
        if revision:
            source = dataclasses.replace(source, revision=unquote(revision))
        return cls(repo, source, retry)

    def choose(self, commit: str | None, first_rules: bool) -> Choice:
        from muon_optax.data.files.hub import HubRepo  # Local data needs no HTTP client.

        assert self.repo is not None
        source = self._source
        store = HubRepo(self.repo, commit or source.revision or "main", self._retry)
        files, format = _select(store, source, first_rules)
        where = {"dataset": self.repo, "revision": source.revision, "commit": store.commit}
        return Choice(store, _wanted(files, source, first_rules), format, where)


class _Paths(Location):
    """Files, folders and globs, whose files are named from the folder that holds them all."""

    def __init__(self, source: Source) -> None:
        self._source = source

    @abc.abstractmethod
    def _look(self, path: str) -> tuple[str, DataFile | str | None]:
        """A path's folder, and its file or its glob in there. Neither, if it is the folder."""

    @abc.abstractmethod
    def _store(self, folder: str) -> Store:
        """The files below a folder that ``_look`` gave, or one above it."""

    def _look_at_all(self) -> list[tuple[str, DataFile | str | None]]:
        return list(map(self._look, self._source.paths))

    def choose(self, commit: str | None, first_rules: bool) -> Choice:
        looks, files, formats = self._look_at_all(), [], set()
        root = posixpath.commonpath([folder for folder, _ in looks])
        for path, (folder, named) in zip(self._source.paths, looks, strict=True):
            one, format = dataclasses.replace(self._source, path=path), self._source.format
            if named is None:
                found, format = _select(self._store(folder), one, first_rules)
            else:
                _check_names_its_files(one)
                if isinstance(named, str):
                    found = _matches(self._store(folder), [named], one, first_rules)
                else:
                    found = [named]
            below = folder[len(root) :].strip("/")
            files += [DataFile(posixpath.normpath(posixpath.join(below, n)), s) for n, s in found]
            formats.add(format)
        if len(formats) > 1:
            raise DataError(
                f"The folders of {self._source.name} ask for different formats. Mix them instead."
            )
        return Choice(self._store(root), _wanted(files, self._source, first_rules), format, {})


class _Disk(_Paths):
    is_local = True

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self._working_folder = Path.cwd()

    def _look(self, path: str) -> tuple[str, DataFile | str | None]:
        given = Path(os.path.expanduser(path))
        full = self._working_folder / given
        if full.is_dir():
            return full.as_posix(), None
        if full.is_file():
            return full.parent.as_posix(), DataFile(full.name, full.stat().st_size)
        if full.exists():
            raise DataError(f"{path} cannot be read twice. Save its content to a file.")
        if not is_glob(path):
            raise DataError(
                f"{path} does not exist. If it is on the Hub, give {_HUB_PREFIX}org/name alone."
            )
        folder, pattern = split_glob(given.as_posix())
        return (self._working_folder / folder).as_posix(), pattern

    def _store(self, folder: str) -> Store:
        return LocalFolder(Path(folder), self._source.exclude)


class _Urls(_Paths):
    def __init__(self, source: Source, retry: RetryPolicy) -> None:
        from muon_optax.data.files import urls  # Local data needs no HTTP client.

        super().__init__(source)
        self._site, self._folder = urls.site_of(source.paths, retry), urls.UrlFolder

    def _look_at_all(self) -> list[tuple[str, DataFile | str | None]]:
        paths = list(map(self._site.path_of, self._source.paths))
        return side_by_side(lambda path, _: self._look(path), paths)

    def _look(self, path: str) -> tuple[str, DataFile | str | None]:
        if is_glob(path):
            return split_glob(path)
        if (size := self._site.size_of(path)) is None:
            return path.rstrip("/"), None
        return posixpath.dirname(path), DataFile(posixpath.basename(path), size)

    def _store(self, folder: str) -> Store:
        return self._folder(self._site, folder)


def _check_names_its_files(source: Source) -> None:
    if source.config or source.data_files or source.split != "train":
        raise DataError(
            f"{source.name} already names its files, so config, split and data_files do not "
            "apply. Leave them out, or give a folder."
        )


def _select(store: Store, source: Source, first_rules: bool) -> tuple[list[DataFile], FileFormat]:
    """The files that a source means in a folder or repository."""
    if source.data_files is None:
        from muon_optax.data.files import splits  # Importing datasets takes seconds.

        choose = splits.split_files_of_version_1 if first_rules else splits.split_files
        return choose(store, source)
    if source.config or source.split != "train":
        raise DataError(f"{source.name}: data_files replaces config and split. Give only one kind.")
    patterns = [source.data_files] if isinstance(source.data_files, str) else source.data_files
    return _matches(store, patterns, source, first_rules), source.format


def _matches(
    store: Store, patterns: Sequence[str], source: Source, first_rules: bool
) -> list[DataFile]:
    """The files of the user's patterns. As in `datasets`, wildcards pass over a dataset's metadata.

    Whoever says how to read Markdown means each `README.md` too.
    """
    files = find_all(store, patterns)
    if first_rules:
        return files
    named = set(map(posixpath.basename, patterns))
    caught = [
        file for file in _wanted(files, source, True) if posixpath.basename(file.name) not in named
    ]
    passed = {
        f for f in metadata_among(caught) if not (source.format.kind and f.name.endswith(".md"))
    }
    if notable := sorted(file for file in passed if not file.name.endswith(".md")):
        _log.warning(
            "%s: left out %s, as no data. To read one, name it.", source.name, some_names(notable)
        )
    if paperwork := [file for file in caught if is_paperwork(file) and kind_of(file.name)]:
        _log.warning(
            "%s: the pattern takes %s for data. If that is wrong, use exclude.",
            source.name,
            some_names(paperwork),
        )
    return [file for file in files if file not in passed]


def _wanted(files: list[DataFile], source: Source, first_rules: bool) -> list[DataFile]:
    return [
        file
        for file in dict.fromkeys(files)
        if not excluded(file.name, source.exclude) and (first_rules or not is_companion(file.name))
    ]
