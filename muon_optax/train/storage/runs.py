"""Opening a saved run, to use its model."""

import dataclasses
import os

import jax

import muon_optax as mx
from muon_optax._common.checks import parse
from muon_optax._common.errors import TrainError
from muon_optax.models import Transformer
from muon_optax.train.config.tables import Config, MeshConfig
from muon_optax.train.program import Program
from muon_optax.train.storage.checkpoints import Record, restore_newest
from muon_optax.train.storage.folder import TOKENIZER, run_path


def load_model(run: str | os.PathLike[str]) -> tuple[Transformer, Config]:
    """A run's newest intact model, in float32 on one device, and the run's config.

    The config's tokenizer is the run's own copy, if it has one: the original may have changed.
    """

    def program_of(record: Record) -> Program:
        config = dataclasses.replace(parse(Config, record.config), mesh=MeshConfig())
        return Program(config, jax.local_devices()[:1])

    restored = restore_newest(run_path(run), lambda record: program_of(record).state)
    if restored is None:
        raise TrainError(f"{run} has no checkpoint: give the --out folder of a run")
    state, record = restored
    config = parse(Config, record.config)
    if config.data.tokenizer != "bytes" and os.path.isdir(copy := run_path(run) / TOKENIZER):
        data = dataclasses.replace(config.data, tokenizer=os.fspath(copy))
        config = dataclasses.replace(config, data=data)
    if config.optimizer.master_weights:
        state = state._replace(params=mx.read_masters(state.params, state.opt_state))
    return state.merge(program_of(record).model), config
