"""Training runs of one model on the built-in corpus, with any contender, rate, length and seed."""

import contextlib
import dataclasses
import functools
import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from flax import nnx

from benchmarks.sweep.contenders import CONTENDERS
from muon_optax.data import token_batches
from muon_optax.models import Transformer
from muon_optax.train import Config, load_config
from muon_optax.train.config.loading import with_vocabulary
from muon_optax.train.loss import Batch, language_loss
from muon_optax.train.optimizer import make_schedule
from muon_optax.train.state import variables_of, with_variables
from muon_optax.train.step import cut

HELD_OUT_BATCHES = 32


class Run(NamedTuple):
    """One training run. The seed decides the first weights and the order of the data."""

    name: str
    steps: int
    rate: float
    seed: int


class Trainer:
    """Compiles the model once, and each optimizer once: the rate is an argument of the step."""

    def __init__(self, config: Config) -> None:
        model = dataclasses.replace(config.model, remat=False)  # The same gradients, sooner.
        self._config = with_vocabulary(dataclasses.replace(config, model=model))
        self._model = nnx.eval_shape(lambda: Transformer(self._config.model, rngs=nnx.Rngs(0)))
        self._weights = jax.jit(
            lambda key: variables_of(Transformer(self._config.model, rngs=nnx.Rngs(key)))[0]
        )
        self._sums = jax.jit(lambda p, b: language_loss(with_variables(self._model, p, {}), b)[:2])
        self._gradients = jax.jit(self._mean_gradients)
        self._updater = functools.cache(self._make_updater)
        self._batches = functools.cache(self._read)

    def held_out_loss(self, run: Run) -> float:
        """The loss after a whole warm-up and decay of `run.steps`; infinite if it diverged."""
        schedule = make_schedule(dataclasses.replace(self._config, steps=run.steps), run.rate)
        rates = np.asarray(jax.vmap(schedule)(np.arange(run.steps)))
        params, _ = self._train(
            run.name, self._start(run.name, run.seed), self._batches(run.seed, run.steps), rates
        )
        sums = [self._sums(params, batch) for batch in self._batches(None, HELD_OUT_BATCHES)]
        total, targets = np.sum(sums, axis=0, dtype=float)
        return float(total / targets) if math.isfinite(total) else math.inf

    def seconds_a_step(self, names: list[str], rounds: int = 9) -> dict[str, float]:
        """The median time of a whole training step, with the contenders taking turns."""
        batches, rates = self._batches(0, 8), np.full(8, 1e-3, np.float32)
        states = {name: self._train(name, self._start(name, 0), batches, rates) for name in names}
        times: dict[str, list[float]] = {name: [] for name in names}
        for name in names * rounds:
            start = time.perf_counter()
            states[name] = self._train(name, states[name], batches, rates)
            times[name].append((time.perf_counter() - start) / len(batches))
        return {name: statistics.median(values) for name, values in times.items()}

    def _mean_gradients(self, params: Any, batch: Batch) -> Any:
        def add(total: Any, part: Batch) -> tuple[Any, jax.Array]:
            grads, targets = jax.grad(self._sums, has_aux=True)(params, part)
            return optax.tree.add(total, grads), targets

        # A CPU is quicker on parts that fit its cache.
        parts = math.gcd(self._config.batch_size, 8) if jax.default_backend() == "cpu" else 1
        total, targets = jax.lax.scan(add, optax.tree.zeros_like(params), cut(batch, parts))
        return optax.tree.scale(1 / targets.sum(), total)

    def _start(self, name: str, seed: int) -> tuple[Any, Any]:
        params = self._weights(jax.random.key(seed))
        return params, jax.jit(CONTENDERS[name].build(self._model, 1.0).init)(params)

    def _train(self, name: str, state: Any, batches: list[Batch], rates: Iterable[Any]) -> Any:
        for batch, rate in zip(batches, rates, strict=True):
            state = self._updater(name)(*state, self._gradients(state[0], batch), rate)
        return jax.block_until_ready(state)

    def _make_updater(self, name: str) -> Callable[..., Any]:
        def update(params: Any, state: Any, grads: Any, rate: jax.Array) -> tuple[Any, Any]:
            updates, state = CONTENDERS[name].build(self._model, rate).update(grads, state, params)
            return optax.apply_updates(params, updates), state

        return jax.jit(update, donate_argnums=(0, 1))

    def _read(self, seed: int | None, count: int) -> list[Batch]:
        """The batches of a seed, or the held-out ones."""
        c = self._config
        dataset = token_batches(
            c.data,
            batch_size=c.batch_size,
            seq_len=c.seq_len,
            seed=seed or 0,
            evaluation=seed is None,
        )
        with contextlib.closing(iter(dataset)) as batches:
            return list(itertools.islice(batches, count))


_trainer = functools.cache(lambda file: Trainer(load_config(file)))


def held_out_loss(config_file: str | None, run: Run) -> float:
    """`Trainer.held_out_loss` for a worker process, which keeps its compiled programs."""
    return _trainer(config_file).held_out_loss(run)
