"""Files on the Hugging Face Hub at one commit, in few enough requests for a pod's rate limit.

The Hub client gives us the endpoint, token and proxy settings. Its own file system is not used,
because it retries and waits by fixed rules, has calls with no timeout, and accepts a range that
comes back short.
"""

import contextlib
import hashlib
import json
import os
import posixpath
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, TypeVar
from urllib.parse import quote

import filelock
from huggingface_hub import constants, get_session
from huggingface_hub.utils import build_hf_headers

from muon_optax._common.errors import DataError
from muon_optax._common.http import httpx
from muon_optax.data.files.http import HttpClient, describe
from muon_optax.data.files.retry import Heartbeat, RetryPolicy, TransientError, timeout_of
from muon_optax.data.files.store import DataFile

T = TypeVar("T")
# Paths with their sizes, which are None for folders.
_Entries = dict[str, int | None]

_LOG_IN = "log in with `hf auth login` or set HF_TOKEN"
# How many folders of a large repository are listed before listing all of it is tried as well.
_FEW_FOLDERS = 4


class _NoSuchFolder(DataError):
    """The Hub says that the repository has no such folder."""


class HubRepo(HttpClient):
    """A ``Store`` over a dataset repository, at the ``commit`` that a revision names at first."""

    def __init__(self, repo: str, revision: str, retry: RetryPolicy) -> None:
        super().__init__(retry)
        self.repo, self.commit = repo, revision
        url = f"{self._api('revision')}?expand=sha"
        self.commit, _ = self._json(url, repo, lambda info: str(info["sha"]), exists=False)
        self._folders: dict[tuple[str, bool], _Entries] = {}
        # The whole tree as far as it has been read, and the address of its next page.
        self._tree: _Entries = {}
        self._next_page: str | None = self._tree_url("", deep=True)
        self._listing = threading.RLock()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_listing": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _listing=threading.RLock())

    def list(self, folder: str, deep: bool) -> Iterator[DataFile]:
        with self._listing:
            entries = self._entries(folder, deep)
        return (DataFile(name, size) for name, size in entries.items() if size is not None)

    def open(self, file: DataFile, stop: threading.Event, read_ahead: bool = True) -> BinaryIO:
        url = f"{constants.ENDPOINT}/datasets/{self.repo}/resolve/{self.commit}/{quote(file.name)}"
        return self.download(url, file.size, self.locate(file.name), stop, read_ahead)

    def locate(self, name: str) -> str:
        return f"{self.repo}/{name}"

    def session(self) -> httpx.Client:
        if constants.is_offline_mode():
            raise DataError(f"Cannot read {self.repo}: HF_HUB_OFFLINE is set.")
        return get_session()

    def credentials(self, url: str) -> dict[str, str]:
        ours = url.startswith(f"{constants.ENDPOINT}/")  # The CDN must not see the token.
        return build_hf_headers(library_name="muon-optax", token=None if ours else False)

    def signs(self, url: str) -> bool:
        return url.startswith(f"{constants.ENDPOINT}/") and "/resolve/" in url

    def refusal(self, response: httpx.Response, what: str, exists: bool) -> Exception:
        code, status = response.headers.get("X-Error-Code"), response.status_code
        if code == "GatedRepo":
            return DataError(
                f"{self.repo} is gated: ask for access on its Hub page, and {_LOG_IN}. The Hub "
                f"says: {describe(response)}."
            )
        if not exists:
            if code == "RevisionNotFound":
                return DataError(f"{self.repo} has no revision {self.commit!r}.")
            if status == 404 and code != "RepoNotFound" and "/tree/" in response.url.path:
                return _NoSuchFolder(f"The Hub does not have {what}.")
            if code == "RepoNotFound" or status == 401:
                return DataError(
                    f"{self.repo} is neither a local path nor a dataset on the Hub that you can "
                    f"see. Check the name; for a private dataset, {_LOG_IN}. The Hub says: "
                    f"{describe(response)}."
                )
        error = super().refusal(response, what, exists)
        if isinstance(error, DataError) and status in (401, 403):
            return DataError(f"{error} Check your access, and {_LOG_IN}.")
        return error

    def _entries(self, folder: str, deep: bool) -> _Entries:
        """Most repositories fit one page, which then answers every question.

        A larger one is listed folder by folder. Past a few folders, each also buys one more page
        of the whole tree, which keeps the calls within twice those of the cheaper way.
        """
        if (folder, deep) not in self._folders:
            whole = (folder, deep) == ("", True)
            pages = not self._tree or len(self._folders) >= _FEW_FOLDERS
            while self._next_page and (pages or whole):
                entries, self._next_page = self._page(self._next_page, exists=True)
                self._tree |= entries
                pages = False
            prefix = posixpath.join(folder, "")
            self._folders[folder, deep] = {
                name: size
                for name, size in self._covering(folder, deep).items()
                if name.startswith(prefix) and (deep or "/" not in name[len(prefix) :])
            }
        return self._folders[folder, deep]

    def _covering(self, folder: str, deep: bool) -> _Entries:
        """A listing that includes the one asked for."""
        if self._next_page is None:
            return self._tree
        for (other, all_below), entries in self._folders.items():
            if all_below and f"{folder}/".startswith(f"{other}/"):
                return entries
        url = self._tree_url(folder, deep)
        try:
            entries, more = self._page(url, exists=not folder)
        except _NoSuchFolder:
            # A 404 may pass, so it is believed only if the folder above agrees.
            if folder not in self._entries(posixpath.dirname(folder), deep=False):
                return {}
            entries, more = self._page(url, exists=True)
        while more:
            page, more = self._page(more, exists=True)
            entries |= page
        return entries

    def _page(self, url: str, exists: bool) -> tuple[_Entries, str | None]:
        """A page of a listing, and the address of the next.

        A commit's listing never changes, so it is kept on disk. Restarts do not ask again, and of
        the processes that share the cache, one asks while the others wait.
        """
        name = hashlib.sha256(url.encode()).hexdigest()
        path = Path(constants.HF_ASSETS_CACHE, "muon-optax", "listings-1", f"{name}.json")
        with contextlib.ExitStack() as turn:
            with contextlib.suppress(OSError, NotImplementedError):  # The cache is only a saving.
                path.parent.mkdir(parents=True, exist_ok=True)
                lock = filelock.FileLock(f"{path}.lock", timeout=3 * timeout_of(self.retry))
                turn.enter_context(lock)
            with contextlib.suppress(OSError, ValueError):
                entries, more = json.loads(path.read_bytes())
                return entries, more
            page = self._json(url, f"the file list of {self.repo}", _as_entries, exists)
            if not page[0]:  # If that was a passing fault, it must not be kept for good.
                return page
            with contextlib.suppress(OSError):
                draft = path.with_suffix(f".{os.urandom(8).hex()}")
                draft.write_text(json.dumps(page))
                draft.replace(path)
            return page

    def _json(
        self, url: str, what: str, parse: Callable[[Any], T], exists: bool
    ) -> tuple[T, str | None]:
        def read(response: httpx.Response, heartbeat: Heartbeat) -> tuple[T, str | None]:
            body = bytearray()
            for chunk in response.iter_bytes():
                heartbeat.received(len(chunk), kept=False)
                body += chunk
            try:
                return parse(json.loads(body)), response.links.get("next", {}).get("url")
            except (ValueError, KeyError, TypeError) as error:
                raise TransientError("the answer was cut short, or is not the Hub's") from error

        return self.get(url, what, read, exists)

    def _tree_url(self, folder: str, deep: bool) -> str:
        path = f"/{quote(folder, safe='')}" if folder else ""
        return f"{self._api('tree')}{path}?recursive={str(deep).lower()}"

    def _api(self, action: str) -> str:
        revision = quote(self.commit, safe="")
        return f"{constants.ENDPOINT}/api/datasets/{self.repo}/{action}/{revision}"


def _as_entries(listing: Any) -> _Entries:
    if not isinstance(listing, list):
        raise TypeError(listing)
    return {e["path"]: int(e["size"]) if e["type"] == "file" else None for e in listing}
