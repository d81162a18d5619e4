"""The training loop."""

import dataclasses
import time
from typing import Any

import jax

from muon_optax.data import DataError, merge_states
from muon_optax.train import hosts
from muon_optax.train.evaluation import HeldOut
from muon_optax.train.hosts import Interrupted, StopSignal
from muon_optax.train.program import Program
from muon_optax.train.reporting.reporter import Reporter
from muon_optax.train.state import TrainState
from muon_optax.train.storage.checkpoints import VERSION, Checkpoints, Record, describe_arrays
from muon_optax.train.storage.folder import RunFolder


class Loop:
    """Takes a state from `step` to the config's last step.

    Both programs are compiled here, ahead of time, so the loop cannot recompile. Between
    checkpoints it only queues work, and reads no result that the devices still need time for.
    """

    def __init__(
        self,
        program: Program,
        batches: Any,
        held_out: HeldOut,
        folder: RunFolder,
        state: TrainState,
        record: Record | None,
    ) -> None:
        self.state, self.step = state, int(state.step)
        self._config, self._batches, self._held_out = program.config, batches, held_out
        self._folder, self._began_with = folder, record.began_with if record else VERSION
        self._position = batches.get_state()
        batches.start_prefetch()
        self._train_step = program.compile_step()

    def run(self, reporter: Reporter, checkpoints: Checkpoints, stop: StopSignal) -> None:
        """Trains until the last step or a signal, and saves where it got to."""
        try:
            self.advance(self._config.steps, reporter, checkpoints, stop)
        except Interrupted:
            pass
        except DataError:
            if jax.process_count() == 1:  # Other hosts would not know to join in.
                self._save(reporter, checkpoints)
            raise
        self._save(reporter, checkpoints)

    def advance(
        self, last: int, reporter: Reporter, checkpoints: Checkpoints, stop: StopSignal
    ) -> None:
        """The steady state: takes the steps up to `last`, unless a signal comes first."""
        while self.step < last and not stop.poll():
            reporter.add(self._take_step(stop))
            checkpoints.check()
            if self.step % self._config.checkpoint.every == 0:
                self._save(reporter, checkpoints)

    def _take_step(self, stop: StopSignal) -> dict[str, Any]:
        asked = time.perf_counter()
        with stop.interruptible():  # An outage must not use up a preemption's grace period.
            batch = next(self._batches)
        waited = time.perf_counter() - asked
        self._position = self._batches.get_state()
        self.state, metrics = self._train_step(self.state, batch)
        self.step += 1
        due = self.step % self._config.eval.every == 0 or self.step == self._config.steps
        if due:
            metrics |= self._held_out.losses(self.state.params)
        return {"step": self.step, **metrics, "data_wait_seconds": waited}

    def _save(self, reporter: Reporter, checkpoints: Checkpoints) -> None:
        if self.step == checkpoints.newest:
            return
        # Logs go first: a diverged run stops here, and no checkpoint is ahead of its metrics.
        reporter.flush()
        self._folder.sync()
        record = Record(
            step=self.step,
            config=dataclasses.asdict(self._config),
            data=merge_states(hosts.gather(self._position)),
            eval_data=self._held_out.start,
            arrays=describe_arrays(self.state),
            began_with=self._began_with,
        )
        checkpoints.save(self.state, record)
