"""Documents in which every token is another number, and ways to find them in batches."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq


class NumberTokenizer:
    """Reads "3 14" as the ids 3 and 14. A document ends with 0."""

    eos_id, mask_id, fingerprint = 0, None, "numbers"

    def __init__(self, vocab_size=2**16, start_id=0):
        self.vocab_size, self.start_id = vocab_size, start_id

    def encode(self, text):
        return np.array(text.split(), np.int32)


def numbered(count, seed=0, longest=20, first=2):
    ends = np.cumsum(np.random.default_rng(seed).integers(1, longest, count))
    return [ids.tolist() for ids in np.split(np.arange(ends[-1]) + first, ends[:-1])]


def scored(batch):
    return batch["targets"][batch["weights"] > 0].tolist()


def segments(batch):
    """The ids of each segment: its first input, and then its targets."""
    found = []
    for inputs, targets, ids in zip(
        *map(batch.get, ("inputs", "targets", "segment_ids")), strict=True
    ):
        for number in range(1, ids.max() + 1):
            assert (inputs[ids == number][1:] == targets[ids == number][:-1]).all()
            found.append([inputs[ids == number][0].item(), *targets[ids == number].tolist()])
    return found


def save_rows(path, rows):
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    else:
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)
