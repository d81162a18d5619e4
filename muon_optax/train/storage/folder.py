"""A run's folder, on a disk or in a bucket, and who may write there."""

import contextlib
import json
import os
import re
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
from etils import epath

from muon_optax._common.errors import TrainError, blame
from muon_optax.train import hosts

METRICS = "metrics.jsonl"
TOKENIZER = "tokenizer"


def run_path(name: str | os.PathLike[str]) -> epath.Path:
    """An absolute local path, or a `gs://` URL."""
    scheme, is_url, _ = os.fspath(name).partition("://")
    if is_url and scheme != "gs":
        raise TrainError(f"{name}: a run's folder must be a local path or a gs:// URL")
    return epath.Path(name) if is_url else epath.Path(os.path.realpath(os.path.expanduser(name)))


class RunFolder:
    """The folder of one run.

    A bucket cannot append, so logs are written under `local` and uploaded by `sync`. On a disk,
    `local` is the folder itself.

    A bucket cannot lock either. There the later of two runs claims the folder, which is what a
    restart after preemption needs, and the earlier one stops before it writes again.
    """

    def __init__(self, path: epath.Path, local: Path) -> None:
        self.path, self.local = path, local
        self._owner = ""
        self.remote = os.fspath(path) != os.fspath(local)

    @classmethod
    @contextlib.contextmanager
    def open(cls, name: str) -> Iterator["RunFolder"]:
        """Creates the folder and, on a disk, locks it until the block or the process ends."""
        path = run_path(name)
        with contextlib.ExitStack() as stack:
            if "://" in name:
                local = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            else:
                local = Path(path)
                with blame(f"cannot make the folder {name}"):
                    local.mkdir(parents=True, exist_ok=True)
            if hosts.is_primary():
                try:
                    stack.enter_context(filelock.FileLock(local / ".lock", timeout=0))
                except filelock.Timeout:
                    raise TrainError(
                        f"another run is using {name}: stop it, or choose another --out"
                    ) from None
            yield cls(path, local)

    @contextlib.contextmanager
    def claimed(self, config: dict[str, Any]) -> Iterator[None]:
        """Marks the folder as this run's, with its config for people to read; syncs at the end."""
        if hosts.is_primary():
            self._owner = uuid.uuid4().hex
            (self.path / ".owner").write_text(self._owner)
            (self.path / "run-config.json").write_text(json.dumps(config, indent=2) + "\n")
            if self.remote and (self.path / METRICS).exists():
                (self.path / METRICS).copy(self.local / METRICS)
        self._owner = hosts.gather(self._owner)[0]
        if not all(hosts.gather(self._is_owned())):
            raise TrainError(
                f"the hosts do not all see the same {self.path}: "
                "--out must be a gs:// URL or on a shared file system"
            )
        try:
            yield
        finally:
            self.sync()

    def sync(self) -> None:
        """Checks that the folder is still this run's, and uploads the logs if it is a bucket."""
        if not hosts.is_primary():
            return
        if not self._is_owned():
            raise TrainError(f"a later run has claimed {self.path}, so this one stops")
        if self.remote:
            for file in self.local.rglob("[!.]*"):
                if file.is_file():
                    epath.Path(file).copy(self.path / file.relative_to(self.local), overwrite=True)

    def _is_owned(self) -> bool:
        try:
            return (self.path / ".owner").read_text() == self._owner
        except FileNotFoundError:
            return False


def brief(error: BaseException) -> str:
    """An error on one short line, without the paths and payloads that TensorStore adds."""
    text = re.sub(r'"([^"]*)"', lambda m: '"..."' if "/" in m[1] else m[0], str(error))
    text = re.split(r" \[[a-z_ ]+='", text)[0]
    return " ".join(text.split())[:400] or type(error).__name__
