"""Documents in which every token is another number, and ways to find them in batches."""

import numpy as np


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
