"""Data to test with, and ways to look at batches."""

import gzip
import inspect
import itertools
import json
import os
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings

from muon_optax.data import Recipe, RetryPolicy, Source

QUICK = RetryPolicy(max_retries=3, initial_delay=0.001, max_delay=0.004, timeout=5)
EOS, MASK = 256, 257
ROOT = Path(__file__).parents[2]


def given_few(*strategies):
    """Hypothesis's `given` for a costly test: 8 examples, and 100 in its long form."""

    def decorate(test):
        @pytest.mark.parametrize("examples", [8, pytest.param(100, marks=pytest.mark.long)])
        def both(examples, **fixtures):
            settings(max_examples=examples)(given(*strategies)(test))(**fixtures)

        others = list(inspect.signature(test).parameters.values())[: -len(strategies)]
        both.__signature__ = inspect.Signature(
            [inspect.signature(both).parameters["examples"], *others]
        )
        return both

    return decorate


def documents(count, seed=0, longest=60):
    """Distinct one-line texts that do not compress to nothing."""
    rng = random.Random(seed)
    return [f"{seed}.{i} {rng.randbytes(rng.randrange(longest // 2)).hex()}." for i in range(count)]


def write(path, texts, row_group_size=50):
    """Saves texts in the format that the path's name announces."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        pq.write_table(pa.table({"text": texts}), path, row_group_size=row_group_size)
        return str(path)
    lines = texts if ".txt" in path.suffixes else [json.dumps({"text": text}) for text in texts]
    data = "".join(line + "\n" for line in lines).encode()
    path.write_bytes(gzip.compress(data, 6, mtime=0) if path.suffix == ".gz" else data)
    return str(path)


def write_shards(folder, suffix, shards, rows, seed=0, **options):
    """Saves ``shards`` files of a train split, and returns all their texts."""
    texts = documents(shards * rows, seed, **options)
    for i in range(shards):
        write(folder / f"train-{i:02}{suffix}", texts[i * rows : (i + 1) * rows])
    return texts


def recipe(*paths, **options):
    sources = tuple(p if isinstance(p, Source) else Source(str(p)) for p in paths)
    return Recipe(sources, **{"holdout": 0.0, "shuffle_window": 1024, "retry": QUICK} | options)


def texts_of(rows):
    return [row["text"] for row in rows]


def take(iterable, count):
    return list(itertools.islice(iterable, count))


def through_json(state):
    return json.loads(json.dumps(state))


def joined(batches):
    return {key: np.concatenate([batch[key] for batch in batches]) for key in batches[0]}


def assert_same(batches, expected):
    assert len(batches) == len(expected) > 0
    np.testing.assert_equal(joined(batches), joined(expected))


def unpack(batches):
    """The byte-level documents in unshuffled batches."""
    rows = joined(batches)
    tokens = rows["targets"][rows["weights"] > 0]
    parts = np.split(tokens, np.flatnonzero(tokens == EOS) + 1)[:-1]
    return [part[:-1].astype(np.uint8).tobytes().decode() for part in parts]


def python(code, *args, env=None):
    """Starts a fresh interpreter, whose output can be read as text."""
    return subprocess.Popen(
        [sys.executable, "-c", code, *map(str, args)],
        env=os.environ | (env or {}),
        cwd=ROOT,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def output_of(process):
    """The JSON on the last line of a process that must succeed."""
    try:
        out, err = process.communicate(timeout=180)
    finally:
        process.kill()
    assert process.returncode == 0, err
    return json.loads(out.splitlines()[-1])
