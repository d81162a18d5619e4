"""Files on the Hugging Face Hub, read at one commit by range requests that are checked and retried.

Retrying at the level of bytes means that no decompressor, parser or shuffle buffer ever sees an
outage. The Hub client gives us the endpoint, token, proxy settings and error types. Its own file
system is not used, because it retries and waits by fixed rules, has calls with no timeout, and
accepts a range that comes back short.
"""

import dataclasses
import email.utils
import io
import json
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, TypeVar, cast
from urllib.parse import quote

import httpx2
from huggingface_hub import constants, errors, get_session
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, parse_ratelimit_headers

from muon_optax._common.errors import DataError
from muon_optax.data.files.retry import RetryPolicy, TransientError, with_retries
from muon_optax.data.files.store import DataFile

T = TypeVar("T")


class _NoSuchEntry(DataError):
    """The repository has no such file or folder."""


@dataclasses.dataclass(frozen=True)
class HubRepo:
    """A ``Store`` over a dataset repository at one revision."""

    repo: str
    revision: str
    retry: RetryPolicy

    def pinned(self) -> "HubRepo":
        """The same repository at the commit that the revision names now."""
        url = f"{self._api('revision')}?expand=sha"
        info, _ = self._get(url, self.repo, _read_json, threading.Event())
        return dataclasses.replace(self, revision=info["sha"])

    def list(self, folder: str, deep: bool) -> Iterator[DataFile]:
        path = f"/{quote(folder, safe='')}" if folder else ""
        url: str | None = f"{self._api('tree')}{path}?recursive={str(deep).lower()}"
        what = f"the file list of {self.repo}"
        try:
            entries, url = self._get(cast(str, url), what, _read_json, threading.Event())
        except _NoSuchEntry:
            return
        while True:
            yield from (DataFile(e["path"], e["size"]) for e in entries if e["type"] == "file")
            if url is None:
                return
            entries, url = self._get(url, what, _read_json, threading.Event())

    def open(self, file: DataFile, stop: threading.Event) -> BinaryIO:
        url = (
            f"{constants.ENDPOINT}/datasets/{self.repo}/resolve/{self.revision}/{quote(file.name)}"
        )

        def fetch(start: int, end: int) -> bytes:
            headers = {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
            what = self.locate(file.name)
            return self._get(url, what, lambda r: _read_range(r, start, end), stop, headers)

        return cast(BinaryIO, _RemoteFile(fetch, file.size))

    def locate(self, name: str) -> str:
        return f"{self.repo}/{name}"

    def _api(self, action: str) -> str:
        revision = quote(self.revision, safe="")
        return f"{constants.ENDPOINT}/api/datasets/{self.repo}/{action}/{revision}"

    def _get(
        self,
        url: str,
        what: str,
        read: Callable[[httpx2.Response], T],
        stop: threading.Event,
        headers: dict[str, str] | None = None,
    ) -> T:
        def attempt() -> T:
            try:
                with get_session().stream(
                    "GET",
                    url,
                    headers=build_hf_headers(library_name="muon-optax", headers=headers),
                    timeout=self.retry.timeout or constants.HF_HUB_DOWNLOAD_TIMEOUT,
                ) as response:
                    if not response.is_success:
                        raise self._explain(response, what)
                    return read(response)
            except errors.OfflineModeIsEnabled as error:
                raise DataError(f"Cannot read {what}: HF_HUB_OFFLINE is set.") from error
            except (httpx2.RequestError, OSError) as error:
                raise TransientError(f"{type(error).__name__} ({error})") from error

        return with_retries(attempt, what, self.retry, stop)

    def _explain(self, response: httpx2.Response, what: str) -> Exception:
        """Sorts a refusal by status and type, never by its wording."""
        status = f"HTTP {response.status_code} {response.reason_phrase}".strip()
        if response.status_code in (408, 429) or response.is_server_error:
            return TransientError(status, _retry_after(response))
        log_in = "log in with `hf auth login` or set HF_TOKEN"
        response.read()
        try:
            hf_raise_for_status(response)
        except errors.GatedRepoError:
            return DataError(f"{self.repo} is gated: ask for access on its Hub page, and {log_in}.")
        except errors.RepositoryNotFoundError:
            return DataError(
                f"{self.repo} is neither a local path nor a dataset on the Hub. Check the name; "
                f"for a private dataset, {log_in}."
            )
        except errors.RevisionNotFoundError:
            return DataError(f"{self.repo} has no revision {self.revision!r}.")
        except errors.EntryNotFoundError:
            return _NoSuchEntry(f"The Hub has no {what} at revision {self.revision}.")
        except errors.HfHubHTTPError:
            pass
        advice = f" Check your access, and {log_in}." if response.status_code in (401, 403) else ""
        return DataError(f"The Hub refused {what}: {status}.{advice}")


class _RemoteFile(io.RawIOBase):
    """A file whose every read is one call of ``fetch(start, end)``."""

    def __init__(self, fetch: Callable[[int, int], bytes], size: int) -> None:
        self._fetch, self._size, self._offset = fetch, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._offset = offset + (0, self._offset, self._size)[whence]
        return self._offset

    def read(self, size: int = -1) -> bytes:
        end = self._size if size < 0 else min(self._offset + size, self._size)
        data = self._fetch(self._offset, end) if end > self._offset else b""
        self._offset += len(data)
        return data


def _read_json(response: httpx2.Response) -> tuple[Any, str | None]:
    """The answer, and the address of its next page."""
    try:
        return json.loads(response.read()), response.links.get("next", {}).get("url")
    except ValueError as error:
        raise TransientError("the answer was cut short or is not JSON") from error


def _read_range(response: httpx2.Response, start: int, end: int) -> bytes:
    """Exactly the bytes asked for, also from a server that ignores ranges and sends them all."""
    ranged = response.status_code == 206
    if ranged and not response.headers.get("Content-Range", "").startswith(f"bytes {start}-"):
        raise TransientError("the server sent another part of the file")
    offset, chunks = start if ranged else 0, []
    for chunk in response.iter_bytes():
        if offset + len(chunk) > start:
            chunks.append(chunk[max(start - offset, 0) : max(end - offset, 0)])
        offset += len(chunk)
        if offset > end:
            break
    if offset < end:
        raise TransientError(f"the answer ended {end - offset} bytes early")
    return b"".join(chunks)


def _retry_after(response: httpx2.Response) -> float:
    """The seconds to wait that ``Retry-After`` or the Hub's ``RateLimit`` header asks for."""
    asked = response.headers.get("Retry-After", "").strip()
    if asked.isdecimal():
        return float(asked)
    if date := email.utils.parsedate_tz(asked):
        return email.utils.mktime_tz(date) - time.time()
    limit = parse_ratelimit_headers(response.headers)
    return limit.reset_in_seconds if limit and limit.remaining == 0 else 0.0
