"""A whole run: start or resume, train, and leave the folder in order."""

import dataclasses
import logging
from contextlib import closing
from typing import NamedTuple

import jax

from muon_optax.data import load_tokenizer
from muon_optax.models import Transformer
from muon_optax.train import hosts
from muon_optax.train.config.changes import check_resumable, log_resumption, settled
from muon_optax.train.config.loading import with_vocabulary
from muon_optax.train.config.tables import Config
from muon_optax.train.evaluation import HeldOut
from muon_optax.train.hosts import StopSignal
from muon_optax.train.loop import Loop
from muon_optax.train.mesh import describe_mesh
from muon_optax.train.program import Program
from muon_optax.train.reporting.plot import plot_runs
from muon_optax.train.reporting.reporter import Reporter
from muon_optax.train.state import TrainState
from muon_optax.train.storage.checkpoints import Checkpoints, Record, restore_newest
from muon_optax.train.storage.folder import TOKENIZER, RunFolder

logger = logging.getLogger(__name__)


class Outcome(NamedTuple):
    """How a run ended.

    Attributes:
        model: The model as it now is, on the run's mesh.
        step: The step it is at, and has been saved at.
        signal: The number of the signal that stopped it early, or 0 if it finished.
    """

    model: Transformer
    step: int
    signal: int


def train(config: Config) -> Outcome:
    """Trains in `config.out`, from its newest checkpoint if it has one.

    For many hosts, initialize `jax.distributed` first and call this on each.
    """
    tokenizer = load_tokenizer(config.data.tokenizer)
    config = with_vocabulary(config, tokenizer.vocab_size)
    program = Program(settled(config, None), jax.devices())
    logger.info(
        "%s parameters, %s, mesh %s on %s, writing to %s",
        f"{program.parameters:,}",
        config.optimizer.name,
        describe_mesh(program.mesh.shape),
        jax.devices()[0].device_kind,
        config.out,
    )

    def target(record: Record) -> TrainState:
        nonlocal program
        if (own := settled(config, record)) != program.config:
            program = Program(own, jax.devices())
        check_resumable(record, own, program.state)
        return program.state

    with RunFolder.open(config.out) as folder:
        state, record = restore_newest(folder.path, target) or (None, None)
        config = program.config
        held_out = HeldOut(program, tokenizer, record and record.eval_data)
        with closing(program.batches(tokenizer, record and record.data)) as feed:
            if record is not None:
                log_resumption(record, config)
            loop = Loop(program, feed, held_out, folder, state or program.create_state(), record)
            # Only now that nothing has refused the run does it change the folder.
            with (
                folder.claimed(dataclasses.asdict(config)),
                StopSignal(program.mesh) as stop,
                closing(Reporter(config, folder.local, loop.step)) as reporter,
                closing(Checkpoints(folder.path, loop.step, config.checkpoint.keep)) as checkpoints,
            ):
                if hosts.is_primary() and config.data.tokenizer != "bytes" and not folder.remote:
                    tokenizer.save(folder.local / TOKENIZER)
                loop.run(reporter, checkpoints, stop)
        if hosts.is_primary() and not stop.number:
            plot_runs({folder.path.name: folder.local}, folder.local / "loss.png")
            folder.sync()
    return Outcome(loop.state.merge(program.model), loop.step, stop.number)
