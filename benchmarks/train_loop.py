"""Times the training loop beside its bare jitted step on a batch that is already on the devices.

    python benchmarks/train_loop.py [CONFIG.toml] [--steps 25] [--rounds 8]

The loop streams, tokenizes, packs and transfers its data, and logs every step. Evaluation and
checkpoints are left out, since their cost is set by how often they are asked for.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import closing

import jax

from muon_optax.data import load_tokenizer
from muon_optax.train import load_config
from muon_optax.train.config.loading import with_vocabulary
from muon_optax.train.evaluation import HeldOut
from muon_optax.train.hosts import StopSignal
from muon_optax.train.loop import Loop
from muon_optax.train.program import Program
from muon_optax.train.reporting.reporter import Reporter
from muon_optax.train.storage.checkpoints import Checkpoints
from muon_optax.train.storage.folder import RunFolder
from muon_optax.train.storage.records import Record


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("config", nargs="?")
    parser.add_argument("--steps", type=int, default=25, help="steps in each timing")
    parser.add_argument("--rounds", type=int, default=8, help="interleaved timings of each")
    args = parser.parse_args()

    # The shuffle window is small so that reading and tokenizing happen during the timings.
    settings = {
        "steps": 10**6,
        "eval.batches": 0,
        "checkpoint.every": 10**9,
        "data.shuffle_window": 2**15,
    }
    config = with_vocabulary(load_config(args.config, settings))
    program = Program(config, jax.devices())
    tokenizer = load_tokenizer(config.data.tokenizer)
    state, record = program.create_state(), Record(0, {})
    with (
        tempfile.TemporaryDirectory() as out,
        RunFolder.open(out) as folder,
        closing(program.batches(tokenizer)) as batches,
        closing(Reporter(program, state, record, folder.local)) as reporter,
        closing(Checkpoints(folder.path, 0, 1)) as checkpoints,
        StopSignal(program.mesh) as stop,
    ):
        held_out = HeldOut(program, tokenizer, [])
        loop = Loop(program, state, record, batches, held_out, folder)
        step, batch = program.compile_step(), next(batches)

        def bare() -> None:
            for _ in range(args.steps):
                loop.state, _ = step(loop.state, batch)

        def looped() -> None:
            loop.advance(loop.step + args.steps, reporter, checkpoints, stop)

        def seconds_a_step(run: Callable[[], None]) -> float:
            began = time.perf_counter()
            run()
            jax.block_until_ready(loop.state)
            return (time.perf_counter() - began) / args.steps

        seconds_a_step(looped)  # Warms up.
        rounds = [(seconds_a_step(bare), seconds_a_step(looped)) for _ in range(args.rounds)]

    ratios = [b / a for a, b in rounds]
    bare_time, loop_time = (statistics.mean(times) for times in zip(*rounds, strict=True))
    print(f"{jax.device_count()} x {jax.devices()[0].device_kind}")
    print(f"bare step {1e3 * bare_time:.1f} ms, loop {1e3 * loop_time:.1f} ms")
    print(f"ratio {loop_time / bare_time:.3f} (rounds from {min(ratios):.3f} to {max(ratios):.3f})")


if __name__ == "__main__":
    main()
