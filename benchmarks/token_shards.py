"""Tokens a second from local shards through `token_batches`, beside a bare `numpy.memmap` loop.

python -m benchmarks.token_shards [--tokens 200000000]
"""

import argparse
import itertools
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from muon_optax.data import Recipe, Source, token_batches
from muon_optax.data.formats.megatron import index_bytes

EOS, FILES = 256, 8

Batches = Iterator[dict[str, np.ndarray]]


def write(folder: Path, tokens: int) -> None:
    """Documents of 1,000 tokens in the mean, as flat files and again with Megatron's index."""
    rng = np.random.default_rng(0)
    for kind in ("flat", "indexed"):
        (folder / kind).mkdir()
    for number in range(FILES):
        lengths = rng.geometric(1 / 1000, tokens // FILES // 1000) + 1
        ids = rng.integers(0, EOS, lengths.sum(), np.uint16)
        ids[np.cumsum(lengths) - 1] = EOS
        ids.tofile(folder / f"flat/{number}.bin")
        (folder / f"indexed/{number}.bin").hardlink_to(folder / f"flat/{number}.bin")
        (folder / f"indexed/{number}.idx").write_bytes(index_bytes(lengths, ids.dtype))


def memmap_batches(folder: Path, batch_size: int, seq_len: int) -> Batches:
    """The same five arrays from shuffled sequences, with no holdout, checks or state."""
    rng, columns = np.random.default_rng(0), np.arange(seq_len, dtype=np.int32)
    for path in itertools.cycle(sorted(folder.glob("*.bin"))):
        ids = np.asarray(np.memmap(path, np.uint16, "r"))
        rows = np.lib.stride_tricks.sliding_window_view(ids, seq_len + 1)[::seq_len]
        order = rng.permutation(len(rows))
        for at in range(0, len(order) - batch_size + 1, batch_size):
            chosen = rows[order[at : at + batch_size]]
            inputs = chosen[:, :-1].astype(np.int32)
            begins = inputs == EOS
            begins[:, 0] = True
            yield {
                "inputs": inputs,
                "targets": chosen[:, 1:].astype(np.int32),
                "weights": np.ones(inputs.shape, np.float32),
                "segment_ids": np.cumsum(begins, axis=1, dtype=np.int32),
                "positions": columns - np.maximum.accumulate(columns * begins, axis=1),
            }


def rates(start: Callable[[], Batches], tokens: int) -> tuple[float, float]:
    """Millions of tokens a second and a CPU second, with the start and all that is read ahead."""
    wall, cpu, seen = time.perf_counter(), time.process_time(), 0
    batches = start()
    while seen < tokens:
        seen += next(batches)["targets"].size
    batches.close()
    return seen / 1e6 / (time.perf_counter() - wall), seen / 1e6 / (time.process_time() - cpu)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=200_000_000)
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--seq-len", type=int, default=1024)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    shape = {"batch_size": options.batch_size, "seq_len": options.seq_len}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write(folder, options.tokens)

        def ours(*sources: Source) -> Callable[[], Batches]:
            return lambda: iter(token_batches(Recipe(sources), **shape))

        flat, indexed = Source(folder / "flat", weight=2), Source(folder / "indexed")
        contenders = {
            "`numpy.memmap` loop": lambda: memmap_batches(folder / "flat", **shape),
            "Flat shards": ours(flat),
            "Megatron's shards": ours(indexed),
            "A mixture of both": ours(flat, indexed),
        }
        runs = [
            [rates(start, options.tokens) for start in contenders.values()]
            for _ in range(options.repeats)
        ]
    medians = [
        list(map(statistics.median, zip(*own, strict=True))) for own in zip(*runs, strict=True)
    ]
    print("| Reader | Million tokens a second | A CPU second |\n|---|--:|--:|")
    for reader, own in zip(contenders, medians, strict=True):
        cells = (f"{x:.0f} ({x / bare:.2f}×)" for x, bare in zip(own, medians[0], strict=True))
        print(f"| {reader} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
