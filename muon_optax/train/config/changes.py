"""Whether a config may carry on from a checkpoint."""

import dataclasses
import fnmatch
import json
import logging
import operator
from collections.abc import Mapping
from typing import Any

from muon_optax._common.checks import parse
from muon_optax._common.errors import TrainError
from muon_optax.train.config.optimizer import FORMER_DEFAULTS
from muon_optax.train.config.tables import Config, replaced
from muon_optax.train.state import TrainState
from muon_optax.train.storage.checkpoints import Record, describe_arrays

logger = logging.getLogger(__name__)

# These say what the weights, the optimizer's state and the data position mean...
_FIXED = (
    *("model", "init_from", "optimizer.name", "optimizer.layout"),
    *("data", "seed", "batch_size", "seq_len", "mask_rate"),
)
# ...except for these, which say how to compute them or where to find the data. The data position
# refuses other files and another tokenizer by itself.
_FREE = ("model.dtype", "model.remat", "data.retry", "data.tokenizer", "data.*.path")
_MOST_LINES = 12


def settled(config: Config, record: Record | None) -> Config:
    """`config` with the defaults that are the run's own: a resumed run keeps those it began with.

    Checkpoints store the result, so a later release's default cannot change a run unseen.
    """
    saved = record and saved_config(record)
    rate = config.optimizer.learning_rate or (saved or config).optimizer.peak_rate
    config = replaced(config, "optimizer.learning_rate", rate)
    if record is None or record.began_with > 1:
        return config
    for key, former in FORMER_DEFAULTS.items():
        value_in = operator.attrgetter(key)
        if value_in(config) == value_in(Config()) and value_in(saved) == former:
            config = replaced(config, key, former)
    return _with_the_rate_it_had(config)


def saved_config(record: Record) -> Config:
    """The settings that a checkpoint was really trained with."""
    config = parse(Config, record.config)  # This fills in the keys that were added since.
    if record.began_with > 1:
        return config
    stored = _flatten(record.config)
    for key, former in FORMER_DEFAULTS.items():
        if not any(_under(name, (key,)) for name in stored):
            config = replaced(config, key, former)
    return _with_the_rate_it_had(config)


def _with_the_rate_it_had(config: Config) -> Config:
    """In release 0.1, an AdamW run's `aux_learning_rate` was the rate of every weight."""
    if config.optimizer.name == "adamw" and (rate := config.optimizer.aux_learning_rate):
        return replaced(config, "optimizer.learning_rate", rate)
    return config


def check_resumable(record: Record, config: Config, state: TrainState) -> None:
    """Refuses, with the difference, a config or an abstract state that is another run's."""
    changes = _changes(record, config)
    refused = [changes[key] for key in changes if _under(key, _FIXED) and not _under(key, _FREE)]
    if not refused and (arrays := _differences(record.arrays, describe_arrays(state))):
        refused = [*changes.values(), *arrays.values()]
    if refused:
        raise TrainError(
            f"{config.out} holds a different run. Undo these changes to resume it, or choose "
            f"another --out:{_listed(refused)}"
        )
    if record.step > config.steps:
        raise TrainError(f"{config.out} is at step {record.step}, beyond steps = {config.steps}")


def log_resumption(record: Record, config: Config) -> None:
    """Says where the run goes on from, and which settings are no longer the same."""
    logger.info("resuming from step %d of %d", record.step, config.steps)
    if changes := _changes(record, config):
        logger.warning("these settings have changed:%s", _listed(list(changes.values())))


def _changes(record: Record, config: Config) -> dict[str, str]:
    saved = dataclasses.replace(saved_config(record), out=config.out)
    return _differences(dataclasses.asdict(saved), dataclasses.asdict(config))


def _differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, str]:
    before, after = _flatten(old), _flatten(new)
    return {
        key: f"{key}: was {before.get(key, 'unset')}, now {after.get(key, 'unset')}"
        for key in before | after
        if before.get(key) != after.get(key)
    }


def _flatten(value: Any, key: str = "") -> dict[str, str]:
    if not isinstance(value, Mapping | list | tuple):
        return {} if value is None else {key: json.dumps(value)}
    items = value.items() if isinstance(value, Mapping) else enumerate(value)
    prefix = f"{key}." if key else ""
    return {k: v for name, item in items for k, v in _flatten(item, f"{prefix}{name}").items()}


def _under(key: str, tables: tuple[str, ...]) -> bool:
    return any(fnmatch.fnmatchcase(f"{key}.", f"{table}.*") for table in tables)


def _listed(lines: list[str]) -> str:
    more = [f"and {len(lines) - _MOST_LINES} more"] if len(lines) > _MOST_LINES else []
    return "".join(f"\n  {line}" for line in lines[:_MOST_LINES] + more)
