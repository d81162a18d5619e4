"""The loss on held-out data."""

import contextlib
import itertools
from typing import Any

import jax
import jax.numpy as jnp

from muon_optax.data import Tokenizer, merge_states
from muon_optax.train import hosts
from muon_optax.train.loss import Batch, language_loss
from muon_optax.train.program import Program
from muon_optax.train.state import with_variables
from muon_optax.train.step import cut


class HeldOut:
    """A run's evaluation batches, and the program that scores them.

    They are read once and kept, so each evaluation sees the same ones, and a fault in them shows
    at the start and not hours into the run.

    Attributes:
        start: Where they were read from, for `Record.eval_data`.
    """

    def __init__(self, program: Program, tokenizer: Tokenizer, start: Any) -> None:
        self.start, self._batches = start, []
        if wanted := program.config.eval.batches:
            with contextlib.closing(program.batches(tokenizer, start, evaluation=True)) as batches:
                self.start = merge_states(hosts.gather(batches.get_state()))
                self._batches = list(itertools.islice(batches, wanted))
        if self._batches:
            self._sums = _compile(program)

    def losses(self, params: Any) -> dict[str, jax.Array]:
        """The metrics of an evaluation, which the devices may still be computing."""
        if not self._batches:
            return {}
        return {"eval_loss": _mean([self._sums(params, batch) for batch in self._batches])}


def _compile(program: Program) -> jax.stages.Compiled:
    """`(params, batch) -> [summed loss, targets]`."""

    def evaluate(params: Any, batch: Batch) -> jax.Array:
        def sums(part: Batch) -> jax.Array:
            loss = language_loss(with_variables(program.model, params, {}), part)
            return jnp.stack([loss.total, loss.targets])

        return jax.lax.map(sums, cut(batch, program.config.microbatches)).sum(0)

    with jax.set_mesh(program.mesh):
        return jax.jit(evaluate).lower(program.state.params, program.batch).compile()


@jax.jit
def _mean(sums: list[jax.Array]) -> jax.Array:
    total, count = jnp.stack(sums).sum(0)
    return total / count
