"""The peak memory of `token_batches` on long rows, with its eight readers in one process.

python -m benchmarks.token_memory [--characters 30000000]
"""

import argparse
import itertools
import json
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from muon_optax.data import Recipe, Source, token_batches

FILES = 8


def peak(folder: Path, tokenizer: str) -> tuple[int, int]:
    """The process's peak in MB after its imports, and after four shuffle windows."""

    def so_far() -> int:  # Linux's `ru_maxrss` would start at the parent's peak.
        status = Path("/proc/self/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) * 1024 // 10**6

    before, recipe = so_far(), Recipe((Source(folder),), tokenizer=tokenizer)
    for _ in itertools.islice(token_batches(recipe, batch_size=64, seq_len=1024), 256):
        pass
    return before, so_far()


def save(folder: Path, suffix: str, column: str, value: object, count: int) -> None:
    """Files of ``count`` rows each."""
    first = folder / f"0{suffix}"
    if suffix == ".parquet":
        pq.write_table(pa.concat_tables([pa.table({column: [value]})] * count), first)
    else:
        with first.open("w") as file:
            line = json.dumps({column: value}) if suffix == ".jsonl" else value
            file.writelines([f"{line}\n"] * count)
    for number in range(1, FILES):
        (folder / f"{number}{suffix}").hardlink_to(first)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--characters", type=int, default=30_000_000, help="in a long document")
    parser.add_argument("--tokenizer", default="bytes")
    parser.add_argument("--long-only", action="store_true", help="leave out the short rows")
    options = parser.parse_args()
    rng = np.random.default_rng(0)
    letters = np.frombuffer(b"abcdefghij  ", np.uint8)
    text = letters[rng.integers(0, len(letters), options.characters, np.uint8)].tobytes().decode()
    cases = [
        ("Texts of 4,000 characters", "text", text[:4000], 1000),
        ("Rows of 8,192 ids", "input_ids", rng.integers(0, 258, 8192).tolist(), 1000),
        (f"Texts of {options.characters:,} characters", "text", text, 2),
    ]
    print("| Rows | Format | Peak, MB | Of that, imports |\n|---|---|--:|--:|")
    for (name, *rows), suffix in itertools.product(
        cases[2 * options.long_only :], (".jsonl", ".parquet")
    ):
        fresh = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        with tempfile.TemporaryDirectory() as folder, fresh:
            save(Path(folder), suffix, *rows)
            imports, most = fresh.submit(peak, Path(folder), options.tokenizer).result()
        print(f"| {name} | `{suffix}` | {most} | {imports} |", flush=True)


if __name__ == "__main__":
    main()
