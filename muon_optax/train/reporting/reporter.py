"""Reads each step's metrics without stalling the devices, logs them, and stops a diverged run."""

import collections
import contextlib
import logging
import math
import sys
import time
from pathlib import Path

import jax
from tqdm import tqdm

from muon_optax._common.errors import TrainError
from muon_optax.train import hosts
from muon_optax.train.config.tables import Config
from muon_optax.train.reporting.logs import JsonLines, Row, TensorBoard
from muon_optax.train.storage.folder import METRICS

logger = logging.getLogger(__name__)

# Steps that `tokens_per_second` is averaged over.
_SPEED_WINDOW = 20


class Reporter:
    """Takes the steps after `start`. Every host checks them, and the first one logs them."""

    def __init__(self, config: Config, folder: Path, start: int) -> None:
        self._config = config
        self._pending: collections.deque[Row] = collections.deque()
        self._times = collections.deque([time.perf_counter()], maxlen=_SPEED_WINDOW + 1)
        self._logs: list[JsonLines | TensorBoard] = []
        if hosts.is_primary():
            self._logs.append(JsonLines(folder / METRICS, start))
            if config.tensorboard:
                self._logs.append(TensorBoard(folder / "tensorboard", start))
        self._bar = tqdm(
            initial=start,
            total=config.steps,
            unit="step",
            disable=not hosts.is_primary(),
            dynamic_ncols=True,
            mininterval=0.2 if sys.stderr.isatty() else 10,
        )

    def add(self, row: Row) -> None:
        """Queues a step's numbers, which the devices may still be computing."""
        self._pending.append(jax.copy_to_host_async(row))
        while len(self._pending) > hosts.STEPS_IN_FLIGHT:
            self._report(self._pending.popleft())

    def flush(self) -> None:
        """Waits for the queued steps, and puts their lines safely on the disk."""
        while self._pending:
            self._report(self._pending.popleft())
        for log in self._logs:
            log.flush()

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            for part in (self._bar, *self._logs):
                stack.callback(part.close)

    def _report(self, queued: Row) -> None:
        row = dict.fromkeys(("step", "loss"))  # These lead each line.
        row |= {k: v.item() if isinstance(v, jax.Array) else v for k, v in queued.items()}
        self._times.append(time.perf_counter())
        tokens = (len(self._times) - 1) * self._config.batch_size * self._config.seq_len
        row["tokens_per_second"] = tokens / (self._times[-1] - self._times[0])
        for log in self._logs:
            log.write(row)
        postfix = f"loss {row['loss']:.3f}, {row['tokens_per_second']:,.0f} tokens/s"
        self._bar.set_postfix_str(postfix, refresh=False)
        self._bar.update()
        if "eval_loss" in row:
            logger.info("step %d: held-out loss %.4f", row["step"], row["eval_loss"])
        self._check(row)

    def _check(self, row: Row) -> None:
        state = f"loss {row['loss']:.4g}, grad_norm {row['grad_norm']:.4g}"
        skips = row.get("consecutive_skips", 0)
        if skips > self._config.optimizer.max_consecutive_skips:
            raise TrainError(
                f"stopped at step {row['step']}: {skips} steps in a row were skipped ({state}). "
                "Lower optimizer.learning_rate, or raise optimizer.max_grad_norm or "
                "optimizer.max_consecutive_skips, and resume from the last checkpoint"
            )
        if skips:
            logger.warning("step %d was skipped (%s)", row["step"], state)
        elif not math.isfinite(row["grad_norm"]):
            raise TrainError(
                f"stopped at step {row['step']}: the gradient is not finite ({state}). "
                "Lower optimizer.learning_rate, and resume from the last checkpoint"
            )
