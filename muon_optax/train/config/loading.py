"""A `Config` from a TOML file and the command line's changes to it."""

import dataclasses
import os
import tomllib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from muon_optax._common.checks import parse
from muon_optax._common.errors import TrainError, blame
from muon_optax.data import load_tokenizer, stdlib_recipe
from muon_optax.models.llama import read_llama_config
from muon_optax.train.config.tables import Config

Table = dict[str, Any]

# The vocabulary is padded to this, so that it divides over any usual tensor axis.
_VOCAB_MULTIPLE = 64


def load_config(
    file: str | os.PathLike[str] | None = None,
    overrides: Mapping[str, Any] | None = None,
    *,
    data: str | Sequence[str] = (),
) -> Config:
    """Reads a config, or starts from the defaults.

    Args:
        file: A TOML file.
        overrides: Values by dotted key, such as `{"model.width": 256}`. They are applied last.
        data: Replaces the data: one recipe's TOML file, one Hub id, or files, folders and globs.
    """
    table = {} if file is None else _read_toml(Path(file))
    if isinstance(table.get("train"), list):
        raise TrainError(f"{file} is a data recipe, not a run's config: put --data before it")
    if isinstance(table.get("data"), dict) and "recipe" in table["data"]:
        recipe = Path(file or "").parent / str(table["data"].pop("recipe"))
        table["data"] = _read_toml(recipe) | table["data"]
    if isinstance(recipe_table := table.setdefault("data", {}), dict):
        _choose_sources(recipe_table, [data] if isinstance(data, str) else data)
    for key, value in (overrides or {}).items():
        _assign(table, key, value)
    if isinstance(source := table.get("init_from"), str):
        _inherit_model(table, source)

    config = parse(Config, table)
    if "out" in table:
        return config
    name = config.optimizer.name if file is None else f"{Path(file).stem}-{config.optimizer.name}"
    return dataclasses.replace(config, out=f"runs/{name}")


def is_recipe(data: Sequence[str]) -> bool:
    """Whether `load_config` takes `data` for a recipe's file."""
    return len(data) == 1 and data[0].lower().endswith(".toml")


def parse_assignments(assignments: Iterable[str], flag: str) -> Table:
    """Reads `key=value` strings. A value is TOML if it can be read as that, or else a string."""
    values = {}
    for assignment in assignments:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        if not key or not equals:
            raise TrainError(f"{flag} takes key=value, not {assignment!r}")
        try:
            values[key] = tomllib.loads(f"value = {text}")["value"]
        except tomllib.TOMLDecodeError:
            values[key] = text
    return values


def with_vocabulary(config: Config, tokens: int | None = None) -> Config:
    """Sets `model.vocab_size` from the tokenizer's `tokens`, or checks it against them."""
    size = config.model.vocab_size
    if size is None:
        tokens = tokens or load_tokenizer(config.data.tokenizer).vocab_size
        size = -(-tokens // _VOCAB_MULTIPLE) * _VOCAB_MULTIPLE
    elif tokens is not None and size < tokens:
        raise TrainError(
            f"model.vocab_size is {size}, but the tokenizer {config.data.tokenizer!r} "
            f"has {tokens} tokens"
        )
    return dataclasses.replace(config, model=dataclasses.replace(config.model, vocab_size=size))


def _read_toml(path: Path) -> Table:
    try:
        raw = Path(os.path.expanduser(path)).read_bytes()
        utf16 = raw.startswith((b"\xff\xfe", b"\xfe\xff"))
        return tomllib.loads(raw.decode("utf-16" if utf16 else "utf-8-sig"))
    except OSError as error:
        raise TrainError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        hint = "" if path.suffix.lower() == ".toml" else ". If it is data, put --data before it"
        raise TrainError(f"{path} is not valid TOML: {error}{hint}") from error


def _choose_sources(recipe: Table, data: Sequence[str]) -> None:
    """Puts `data` in place of the recipe's sources, and the built-in corpus in place of none."""
    if data:
        recipe.pop("eval", None)
        if is_recipe(data):
            recipe.pop("train", None)
            recipe |= _read_toml(Path(data[0]))
        else:
            recipe["train"] = [{"path": data[0] if len(data) == 1 else list(data)}]
    elif "train" not in recipe:
        built_in = stdlib_recipe()
        recipe["train"] = [dataclasses.asdict(source) for source in built_in.train]
        recipe.setdefault("holdout", built_in.holdout)


def _assign(table: Table, key: str, value: Any) -> None:
    """Sets a dotted key, in which a number picks an item of a list."""
    node: Any = table
    *parents, last = key.split(".")
    for depth, name in enumerate(parents, 1):
        index = _index(node, name, key)
        child = node[index] if isinstance(node, list) else node.get(name, False)
        if not isinstance(child, bool | dict | list | tuple):
            raise TrainError(f"cannot set {key}: {'.'.join(parents[:depth])} is not a table")
        if isinstance(child, bool):  # A table that is absent, or merely switched on or off.
            child = {}
        node[index] = dict(child) if isinstance(child, dict) else list(child)
        node = node[index]
    node[_index(node, last, key)] = value


def _index(node: Table | list[Any], name: str, key: str) -> Any:
    if isinstance(node, dict):
        return name
    if not name.isdecimal() or int(name) >= len(node):
        raise TrainError(f"cannot set {key}: {name!r} must be an index below {len(node)}")
    return int(name)


def _inherit_model(table: Table, source: str) -> None:
    """Fills the model and the tokenizer in from a Hugging Face model."""
    with blame("init_from"):
        theirs = dataclasses.asdict(read_llama_config(source))
    ours, recipe = table.setdefault("model", {}), table["data"]
    if not isinstance(ours, dict) or not isinstance(recipe, dict):
        return  # `parse` says so.
    for key in ours.keys() & theirs.keys() - {"dtype", "remat"}:
        if ours[key] != theirs[key]:
            raise TrainError(
                f"model.{key} is {ours[key]!r}, but {source} has {theirs[key]!r}: "
                "with init_from, leave it unset"
            )
    table["model"] = theirs | ours
    recipe.setdefault("tokenizer", source)
