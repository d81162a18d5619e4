"""The files of a Hugging Face model, in a local folder or in a Hub repository."""

import contextlib
import functools
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import httpx2
import huggingface_hub
import safetensors

from muon_optax.models.huggingface.family import Settings

Source = str | os.PathLike[str]

CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"
_WEIGHTS = "model*.safetensors"


def read_settings(source: Source, name: str) -> Settings:
    """One of the model's JSON files. Only `config.json` must exist; another is otherwise empty."""
    file = _folder(source, name) / name
    if name != CONFIG and not file.exists():
        return {}
    try:
        settings = json.loads(file.read_bytes())
    except ValueError as error:
        raise ValueError(f"{source}: {name}: {error}") from error
    if not isinstance(settings, dict):
        raise ValueError(f"{source}: {name} must hold a JSON object")
    return settings


def write_settings(file: Path, settings: Settings) -> None:
    """Writes one of a model's JSON files."""
    file.write_text(json.dumps(settings, indent=2) + "\n")


def save_origin(source: Source, folder: Path) -> None:
    """Copies the settings that an export restores, so that a run outlives the model it began as."""
    folder.mkdir(parents=True, exist_ok=True)
    for name in (GENERATION_CONFIG, CONFIG):
        if settings := read_settings(source, name):
            write_settings(folder / name, settings)


@contextlib.contextmanager
def open_tensors(source: Source, prefix: str) -> Iterator[dict[str, Any]]:
    """Yields a function that reads each tensor, by the tensor's name without `prefix`."""
    paths = sorted(_folder(source, _WEIGHTS).glob(_WEIGHTS))
    if not paths:
        raise ValueError(
            f"{source} has no {_WEIGHTS}. PyTorch's pickles are not read: load the model in "
            "transformers, and write it again with save_pretrained"
        )
    readers: dict[str, Any] = {}
    with contextlib.ExitStack() as stack:
        for path in paths:
            try:
                file = stack.enter_context(safetensors.safe_open(path, framework="numpy"))
            except safetensors.SafetensorError as error:
                raise ValueError(f"{path} is damaged: {error}") from error
            for name in file.keys():  # noqa: SIM118
                if (short := name.removeprefix(prefix)) in readers:
                    raise ValueError(f"{path} repeats {name}: remove the stale weight files")
                readers[short] = functools.partial(file.get_tensor, name)
        yield readers


def _folder(source: Source, pattern: str) -> Path:
    """`source` if it is a folder, or else the matching files of that Hub repository."""
    if (local := Path(os.path.expanduser(source))).is_dir():
        return local
    try:
        return Path(huggingface_hub.snapshot_download(str(source), allow_patterns=[pattern]))
    except (OSError, ValueError, httpx2.HTTPError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise FileNotFoundError(
            f"{source} is not a folder, and fetching it from the Hugging Face Hub failed: {reason}"
        ) from error
