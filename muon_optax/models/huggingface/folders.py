"""The files of a Hugging Face model, in a local folder or in a Hub repository."""

import contextlib
import functools
import json
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import huggingface_hub.errors
import safetensors

from muon_optax._common.http import httpx
from muon_optax.models.huggingface.family import Settings

# A local folder, or a Hub id.
Location = str | os.PathLike[str]

CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"
_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_DOWNLOADS = 8


def read_settings(source: Location, name: str) -> Settings:
    """One of the model's JSON files. Only `config.json` must exist; another is otherwise empty."""
    if (file := _find(source, name)) is None:
        if name == CONFIG:
            raise FileNotFoundError(f"{source} has no {CONFIG}, so it is no Hugging Face model")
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


def save_origin(source: Location, folder: Path) -> None:
    """Copies the settings that an export restores, so that a run outlives the model it began as."""
    folder.mkdir(parents=True, exist_ok=True)
    for name in (GENERATION_CONFIG, CONFIG):
        if settings := read_settings(source, name):
            write_settings(folder / name, settings)


@contextlib.contextmanager
def open_tensors(source: Location, prefix: str) -> Iterator[dict[str, Any]]:
    """Yields a function that reads each tensor, by the tensor's name without `prefix`."""
    readers: dict[str, Any] = {}
    with contextlib.ExitStack() as stack:
        for path in _weight_files(source):
            try:
                file = stack.enter_context(safetensors.safe_open(path, framework="numpy"))
            except safetensors.SafetensorError as error:
                raise ValueError(f"{path} is damaged: {error}") from error
            for name in file.keys():  # noqa: SIM118
                if (short := name.removeprefix(prefix)) in readers:
                    raise ValueError(f"{path} repeats {name}: remove the stale weight files")
                readers[short] = functools.partial(file.get_tensor, name)
        yield readers


def _weight_files(source: Location) -> list[Path]:
    """A folder's `model*.safetensors`. A Hub repository's are named by its index, if it has one."""
    if folder := _local(source):
        files = sorted(folder.glob("model*.safetensors"))
    elif whole := _find(source, _WEIGHTS):
        files = [whole]
    else:
        names = sorted(set(read_settings(source, _INDEX).get("weight_map", {}).values()))
        with ThreadPoolExecutor(_DOWNLOADS) as pool:
            files = list(filter(None, pool.map(functools.partial(_find, source), names)))
    if not files:
        raise ValueError(
            f"{source} has no model*.safetensors. PyTorch's pickles are not read: load the model "
            "in transformers, and write it again with save_pretrained"
        )
    return files


def _local(source: Location) -> Path | None:
    folder = Path(os.path.expanduser(source))
    return folder if folder.is_dir() else None


def _find(source: Location, name: str) -> Path | None:
    """A file of a folder or of a Hub repository, or None if the model has no such file.

    Files are fetched by name, as `transformers` does: a listing would count against the Hub's
    tighter limit, and mirrors may not serve one.
    """
    if folder := _local(source):
        return folder / name if (folder / name).exists() else None
    try:
        return Path(huggingface_hub.hf_hub_download(str(source), name))
    except (OSError, ValueError, httpx.HTTPError) as error:
        if name != CONFIG and _is_absent(str(source), name, error):
            return None
        reason = str(error).strip().partition("\n")[0]
        raise FileNotFoundError(
            f"{source} is not a folder, and fetching its {name} from the Hugging Face Hub failed: "
            f"{reason}"
        ) from error


def _is_absent(repository: str, name: str, error: Exception) -> bool:
    """Whether a download failed because there is no such file, and not because of an outage."""
    # The client reports an answer that it does not know, such as a mirror's, as a cache miss.
    for cause in (error, error.__cause__):
        if isinstance(cause, huggingface_hub.errors.HfHubHTTPError):
            return cause.response.status_code == 404
    remembered = huggingface_hub.try_to_load_from_cache(repository, name) is not None
    return remembered or huggingface_hub.is_offline_mode()
