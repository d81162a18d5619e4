"""Training runs of one model on one corpus, with any settings, length and seed."""

import contextlib
import dataclasses
import functools
import itertools
import json
import math
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from benchmarks.sweep.contenders import Settings, build
from muon_optax.data import token_batches
from muon_optax.models import Transformer
from muon_optax.train import Config
from muon_optax.train.config.loading import with_vocabulary
from muon_optax.train.loss import Batch, language_loss
from muon_optax.train.state import variables_of, with_variables
from muon_optax.train.step import cut

HELD_OUT_BATCHES = 32


class Run(NamedTuple):
    """One training run. The seed decides the first weights and the order of the data."""

    settings: Settings
    steps: int
    seed: int


def schedule(n: Settings, steps: int) -> np.ndarray:
    warmup = int(n.warmup * steps)
    decay = min(int(n.decay * steps), steps - warmup)
    t = np.arange(steps)
    fall = 1 - (1 - n.final_fraction) * np.clip((t - (steps - decay)) / decay, 0, 1) ** n.power
    return (np.minimum((t + 1) / (warmup + 1), 1) * fall).astype(np.float32)


class Trainer:
    """Compiles the model once, and an optimizer once for all its numbers. Keeps its batches."""

    def __init__(self, config: Config) -> None:
        model = dataclasses.replace(config.model, remat=False)  # The same gradients, sooner.
        self._config = with_vocabulary(dataclasses.replace(config, model=model))
        self._model = nnx.eval_shape(lambda: Transformer(self._config.model, rngs=nnx.Rngs(0)))
        self._weights = jax.jit(
            lambda key: variables_of(Transformer(self._config.model, rngs=nnx.Rngs(key)))[0]
        )
        self._sums = jax.jit(lambda p, b: language_loss(with_variables(self._model, p, {}), b)[:2])
        self._gradients = jax.jit(self._mean_gradients)
        self._programs = functools.cache(self._compile)
        self._kept: dict[int | None, list[Batch]] = {}

    def held_out_loss(self, run: Run) -> float:
        """The loss after a whole warm-up and decay of `run.steps`; infinite if it diverged."""
        step, (params, state) = self._start(run)
        for i, batch in enumerate(self._batches(run.seed, run.steps)):
            params, state = step(params, state, self._gradients(params, batch), i)
        sums = [self._sums(params, batch) for batch in self._batches(None, HELD_OUT_BATCHES)]
        total, targets = np.sum(sums, axis=0, dtype=float)
        return float(total / targets) if math.isfinite(total) else math.inf

    def seconds_a_step(self, contenders: dict[str, Settings], rounds: int = 25) -> dict[str, float]:
        """The CPU time of the gradient, which is the same for all, plus each contender's update.

        Each is a median, with the contenders taking turns.
        """
        runs = {name: list(self._start(Run(s, rounds, 0))) for name, s in contenders.items()}
        params = self._weights(jax.random.key(0))
        times: dict[str | None, list[float]] = {name: [] for name in (None, *runs)}
        for i, batch in enumerate(self._batches(0, rounds)):
            start = time.process_time()
            grads = jax.block_until_ready(self._gradients(params, batch))
            times[None].append(time.process_time() - start)
            for name, run in runs.items():
                start = time.process_time()
                run[1] = jax.block_until_ready(run[0](*run[1], grads, i))
                times[name].append(time.process_time() - start)
        return {n: statistics.median(times[None]) + statistics.median(times[n]) for n in runs}

    def _start(self, run: Run) -> tuple[Callable[..., Any], tuple[Any, Any]]:
        """The optimizer's step as a function of its number, and the first weights and state."""
        numbers = run.settings.numbers()
        init, update = self._programs(run.settings._replace(**dict.fromkeys(numbers, 0.0)))
        traced = jax.device_put({name: np.float32(x) for name, x in numbers.items()})
        params, rates = self._weights(jax.random.key(run.seed)), schedule(run.settings, run.steps)

        def step(params: Any, state: Any, grads: Any, i: int) -> tuple[Any, Any]:
            return update(params, state, grads, traced, rates[i], run.steps)

        return step, (params, init(params, traced))

    def _mean_gradients(self, params: Any, batch: Batch) -> Any:
        def add(total: Any, part: Batch) -> tuple[Any, jax.Array]:
            grads, targets = jax.grad(self._sums, has_aux=True)(params, part)
            return optax.tree.add(total, grads), targets

        c = self._config
        # A CPU is quicker on parts that fit its cache.
        parts = math.gcd(c.batch_size, c.batch_size * c.seq_len // 256 or 1)
        parts = parts if jax.default_backend() == "cpu" else 1
        total, targets = jax.lax.scan(add, optax.tree.zeros_like(params), cut(batch, parts))
        return optax.tree.scale(1 / targets.sum(), total)

    def _compile(self, switches: Settings) -> tuple[Callable[..., Any], Callable[..., Any]]:
        def init(params: Any, numbers: Any) -> Any:
            tx = build(self._model, switches._replace(**numbers), jnp.ones(()), jnp.ones((), int))
            return tx.init(params)

        def update(params: Any, state: Any, grads: Any, numbers: Any, *clock: Any) -> Any:
            tx = build(self._model, switches._replace(**numbers), *clock)
            updates, state = tx.update(grads, state, params)
            return optax.apply_updates(params, updates), state

        return jax.jit(init), jax.jit(update, donate_argnums=(0, 1))

    def _batches(self, seed: int | None, count: int) -> list[Batch]:
        if len(self._kept.get(seed, [])) < count:
            self._kept[seed] = self._read(
                seed, max(count, 0 if seed is None else self._config.steps)
            )
        return self._kept[seed][:count]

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


class Log:
    """Makes each run once, and keeps its loss as a line of JSON, so that a sweep can be resumed."""

    def __init__(self, file: Path, tasks: dict[str, Callable[[], Config]]) -> None:
        self._file, self.trainer = file, functools.cache(lambda task: Trainer(tasks[task]()))
        rows = map(json.loads, file.read_text().splitlines() if file.exists() else [])
        self.losses: dict[tuple[str, Run], float] = {
            (r["task"], Run(Settings(**r["settings"]), r["steps"], r["seed"])): r["loss"]
            or math.inf
            for r in rows
        }

    def loss(self, task: str, settings: Settings, steps: int, seed: int = 0) -> float:
        """A run's held-out loss."""
        run = Run(settings, steps, seed)
        if (task, run) not in self.losses:
            start = time.process_time()
            loss = self.losses[task, run] = round(self.trainer(task).held_out_loss(run), 4)
            row = {"task": task, "steps": steps, "seed": seed}
            row |= {"loss": loss if math.isfinite(loss) else None, "settings": settings.changed()}
            line = json.dumps(row | {"cpu_seconds": round(time.process_time() - start)})
            with self._file.open("a") as file:
                print(line, file=file)
            print(line, flush=True)
        return self.losses[task, run]
