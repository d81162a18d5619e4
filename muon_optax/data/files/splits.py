"""Configs and splits, with the meaning that `datasets` gives them."""

import dataclasses
import logging
import posixpath
import re
import threading
from typing import Any

import yaml
from datasets import data_files as conventions
from datasets.utils.metadata import MetadataConfigs
from huggingface_hub import DatasetCardData
from huggingface_hub.repocard import REGEX_YAML_BLOCK

from muon_optax._common.errors import DataError
from muon_optax.data.files.store import DataFile, Store, find_all, matching
from muon_optax.data.formats.reader import FileFormat, is_companion, kind_of
from muon_optax.data.recipe import Source

_log = logging.getLogger(__name__)

# The keys of a card's config that mean something to FileFormat, and those that change no row.
_FORMAT_KEYS = {
    "sep": "delimiter",
    "delimiter": "delimiter",
    "sample_by": "sample_by",
    "encoding": "encoding",
    "field": "field",
}
_OTHER_KEYS = {"data_files", "data_dir", "default", "description", "version", "features"}


def split_files(store: Store, source: Source) -> tuple[list[DataFile], FileFormat]:
    """The files of the source's config and split, and the format that the config asks for."""
    config = _choose_config(_read_configs(store), source)
    if unknown := sorted(config.keys() - _FORMAT_KEYS.keys() - _OTHER_KEYS):
        raise DataError(
            f"The card of {source.name} sets {', '.join(unknown)}, which is not supported. "
            "Name the files with data_files to read them as they are."
        )
    asked = {ours: config[key] for key, ours in _FORMAT_KEYS.items() if key in config}
    unset = {key: value for key, value in asked.items() if getattr(source.format, key) is None}
    folder = config.get("data_dir", "").strip("/")
    if "data_files" in config:
        patterns = _choose_split(conventions.sanitize_patterns(config["data_files"]), source)
        found = find_all(store, [posixpath.join(folder, pattern) for pattern in patterns])
        files = _data_only(found, source)
        _report_unread(set(found) - set(files), source)
    else:
        files = _by_convention(store, folder, source)
    return files, dataclasses.replace(source.format, **unset)


def _read_configs(store: Store) -> MetadataConfigs:
    """The ``configs`` section of the dataset card, or of the YAML file that can replace it."""
    top = {file.name: file for file in store.list("", deep=False)}
    metadata: dict[str, Any] = {}
    try:
        for name in ("README.md", ".huggingface.yaml"):
            if name in top:
                with store.open(top[name], threading.Event()) as stream:
                    text = stream.read().decode("utf-8-sig", errors="replace")
                if name == "README.md":
                    text = block[2] if (block := REGEX_YAML_BLOCK.search(text)) else ""
                metadata |= yaml.safe_load(text) or {}
        card = DatasetCardData(configs=metadata.get("configs"))
        return MetadataConfigs.from_dataset_card_data(card)
    except (yaml.YAMLError, ValueError, TypeError) as error:
        raise DataError(
            f"The dataset card {store.locate('README.md')} is invalid: {error}\n"
            "Mend it, or name the files with data_files."
        ) from error


def _choose_config(configs: MetadataConfigs, source: Source) -> dict[str, Any]:
    configs = configs or MetadataConfigs(default={})
    try:
        name = source.config or configs.get_default_config_name()
    except ValueError:  # Several claim to be the default.
        name = None
    if name not in configs:
        problem = "needs a config" if name is None else f"has no config {name!r}"
        raise DataError(f"{source.name} {problem}. It has: {', '.join(map(str, configs))}.")
    return configs[name]


def _choose_split(splits: dict[str, Any], source: Source) -> Any:
    if source.split not in splits:
        raise DataError(
            f"{source.name} has no split {source.split!r}. It has: {', '.join(splits)}. "
            "Choose one, or name the files with data_files."
        )
    return splits[source.split]


def _by_convention(store: Store, folder: str, source: Source) -> list[DataFile]:
    """A split that no card describes: file and folder names such as ``train`` tell it."""
    listed = matching(store.list(folder, deep=True), posixpath.join(folder, "**"))
    data = _data_only(listed, source)
    if not data:
        return []
    inside = {DataFile(posixpath.relpath(f.name, folder or "."), f.size): f for f in sorted(data)}
    sharded = conventions.SPLIT_PATTERN_SHARDED
    names = [re.split("[/-]", file.name)[1] for file in matching(inside, sharded.format(split="*"))]
    for layout in (
        {name: [sharded.format(split=name)] for name in names},
        conventions.DEFAULT_PATTERNS_SPLIT_IN_DIR_NAME,
        conventions.DEFAULT_PATTERNS_SPLIT_IN_FILENAME,
        conventions.DEFAULT_PATTERNS_ALL,
    ):
        splits = {
            str(split): files
            for split, patterns in layout.items()
            if (files := [inside[file] for p in patterns for file in matching(inside, p)])
        }
        if splits:
            break
    chosen = _choose_split(splits, source)
    _report_unread(set(listed).difference(*splits.values()), source)
    return chosen


def _report_unread(files: set[DataFile], source: Source) -> None:
    if names := sorted(file.name for file in files if not _is_metadata(file)):
        _log.warning(
            "%s: %d files, such as %s, are in no split or of no known format, and are not read. "
            "Name the files with data_files to choose for yourself.",
            *(source.name, len(names), names[0]),
        )


def _data_only(files: list[DataFile], source: Source) -> list[DataFile]:
    return [f for f in files if not _is_metadata(f) and (source.format.kind or kind_of(f.name))]


def _is_metadata(file: DataFile) -> bool:
    ignored = (*conventions.FILES_TO_IGNORE, "state.json")
    return posixpath.basename(file.name) in ignored or is_companion(file.name)
