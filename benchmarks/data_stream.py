"""HFStream beside `datasets` streaming, its memory, its exit, and a pod's calls to the Hub.

python -m benchmarks.data_stream [--only PART] [--cpu-seconds]

The data is served by the tests' loopback Hub, so the network's speed plays no part.
"""

import argparse
import functools
import gzip
import json
import os
import random
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from muon_optax.data import HFStream
from tests.data import pod
from tests.data.helpers import write
from tests.fake_hub import Fault, Hub

SUFFIXES = (".parquet", ".jsonl.gz", ".txt.gz")
# Characters a row, and rows: like sentences, and like web pages.
WORKLOADS = {"short": (100, 50_000), "long": (4000, 10_000)}

PEAK = """
import itertools, re, sys
from muon_optax.data import HFStream
{}
print(int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1024)
"""
READ_ALL = PEAK.format('for _ in HFStream(sys.argv[1], data_files="*"): pass')
READ_IN_TURN = PEAK.format("""
readers = [iter(HFStream(sys.argv[1], columns="text")) for _ in range(8)]
for rows in readers * 3: next(rows)
""")
STOP_EARLY = """
import logging, sys, time
from muon_optax.data import Recipe, Source, token_batches
logging.disable(logging.WARNING)
batches = iter(token_batches(Recipe((Source(sys.argv[1]),)), batch_size=8, seq_len=512))
batches.start_prefetch()
time.sleep(1)
print(time.time())
"""


def documents(count: int, length: int) -> list[str]:
    """Stretches of the standard library's source, which compresses as real data does."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = " ".join(word for file in files for word in file.read_text("utf-8").split())
    starts = random.Random(0).choices(range(len(text) - length), k=count)
    return [text[start : start + length] for start in starts]


def publish(hub: Hub, repo: str, suffix: str, texts: list[str]) -> str:
    write(hub.root / repo / f"train{suffix}", texts, row_group_size=1000)
    hub.commit(repo)
    return repo


def timed(
    rows: Iterable[dict], save: Callable[[], object], clock: Callable[[], float]
) -> tuple[float, list[str]]:
    start, texts = clock(), []
    for row in rows:
        texts.append(row["text"])
        save()
    return len(texts) / (clock() - start), texts


def speed(hub: Hub, repeats: int, clock: Callable[[], float]) -> None:
    import datasets

    datasets.config.USE_PARQUET_EXPORT = False
    print("Rows a second: datasets with state_dict() a row; HFStream without and with get_state()")
    print("| Rows | Format | datasets | HFStream | with state |\n|---|---|---:|---:|---:|")
    for name, (length, count) in WORKLOADS.items():
        texts = documents(count, length)
        for suffix in SUFFIXES:
            repo = publish(hub, f"org/{name}{suffix.replace('.', '-')}", suffix, texts)
            rates = []
            for _ in range(repeats):
                theirs = datasets.load_dataset(repo, split="train", streaming=True)
                plain, saving = iter(HFStream(repo)), iter(HFStream(repo))
                plain.get_state(), saving.get_state()  # Like `load_dataset`, this lists the files.
                runs = (
                    timed(theirs, theirs.state_dict, clock),
                    timed(plain, tuple, clock),
                    timed(saving, saving.get_state, clock),
                )
                assert all(read == texts for _, read in runs)
                rates.append([rate for rate, _ in runs])
            peer, *ours = map(statistics.median, zip(*rates, strict=True))
            cells = " | ".join(f"{rate:,.0f} ({rate / peer:.1f}×)" for rate in ours)
            print(f"| {name} | {suffix} | {peer:,.0f} | {cells} |")


def child(code: str, repo: str) -> float:
    return float(subprocess.check_output([sys.executable, "-c", code, repo]))


def memory(hub: Hub, rows: int) -> None:
    print("Peak memory in MiB of a process that reads one file (Linux only)")
    print(f"| Format | {rows:,} long rows | {10 * rows:,} |\n|---|---:|---:|")
    texts = documents(rows, WORKLOADS["long"][0])
    for suffix in SUFFIXES:
        peaks = []
        for times in (1, 10):
            repo = f"org/memory{times}{suffix.replace('.', '-')}"
            path = hub.root / repo / f"train{suffix}"
            if suffix == ".parquet":
                write(path, texts * times, row_group_size=1000)
            else:  # Gzip files can be joined, which saves compressing again.
                write(path, texts)
                path.write_bytes(path.read_bytes() * times)
            hub.commit(repo)
            peaks.append(child(READ_ALL, repo))
        print(f"| {suffix} | {peaks[0]:.0f} | {peaks[1]:.0f} |")


def readers(hub: Hub) -> None:
    for rows, characters in ((1000, 100_000), (3, 30_000_000)):
        print(f"Peak memory in MiB of 8 readers in turn, on {rows:,} rows of {characters:,}")
        in_turn([text * (characters // len(text)) for text in documents(rows, 10**5)])


def in_turn(texts: list[str]) -> None:
    table = pa.table({"text": texts})

    def write_arrow(path: Path) -> None:
        with pa.ipc.new_stream(path, table.schema) as writer:
            writer.write_table(table)

    writers: dict[str, Callable[[Path], object]] = {
        ".txt": lambda path: write(path, texts),
        ".jsonl": lambda path: write(path, texts),
        ".json": lambda path: path.write_text(json.dumps(texts)),
        ".csv": lambda path: table.to_pandas().to_csv(path),
        ".arrow": write_arrow,
        ".parquet": lambda path: pq.write_table(table, path),
        ".parquet.gz": lambda path: path.write_bytes(
            gzip.compress(path.with_suffix("").read_bytes(), 1)
        ),
    }
    with tempfile.TemporaryDirectory() as folder:
        for suffix, save in writers.items():
            save(path := Path(folder, f"a{suffix}"))
            print(f"{suffix}: {child(READ_IN_TURN, str(path)):.0f}", flush=True)


def calls(hub: Hub) -> None:
    print(f"Requests of 64 hosts for a first training and evaluation batch; limits: {pod.LIMITS}")
    for files, shared_cache in ((256, False), (1024, False), (1024, True)):
        with tempfile.TemporaryDirectory() as folder:
            options = {"files": files, "page_size": 1000, "shared_cache": shared_cache}
            print(options, pod.start(Path(folder), hosts=64, **options), flush=True)


def exits(hub: Hub) -> None:
    repo = publish(hub, "org/exit", ".parquet", documents(200_000, 100))
    for during, faults in (("reading", []), ("a stall", ["stall"]), ("a back-off", [429])):
        hub.faults = [Fault(kind, times=99, retry_after=60) for kind in faults]
        stopped = child(STOP_EARLY, repo)
        print(f"Exit during {during}: {time.time() - stopped:.2f} s")


def main() -> None:
    parts = {
        "speed": lambda hub: speed(hub, repeats=5, clock=clock),
        "memory": functools.partial(memory, rows=10_000),
        "readers": readers,
        "exit": exits,
        "pod": calls,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--cpu-seconds", action="store_true", help="for a machine that is busy")
    options = parser.parse_args()
    only, clock = options.only, time.process_time if options.cpu_seconds else time.perf_counter
    with tempfile.TemporaryDirectory() as folder, Hub(folder).in_place() as hub:
        os.environ.update(hub.environment())  # For `datasets`, and for the child processes.
        for name in [only] if only else parts:
            parts[name](hub)
            print()


if __name__ == "__main__":
    main()
