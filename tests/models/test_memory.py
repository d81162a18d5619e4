"""How the compiled step's temporary memory grows with the row and with the vocabulary."""

import functools
import re

import jax
import pytest

from muon_optax.train import load_config
from muon_optax.train.program import Program

pytestmark = pytest.mark.usefixtures("quick_compiles")

WIDTH, TOKENS = 32, 2048


@functools.cache
def temporaries(seq_len, vocab_size):
    model = {"width": WIDTH, "layers": 1, "hidden": WIDTH, "vocab_size": vocab_size}
    rows = {"seq_len": seq_len, "batch_size": TOKENS // seq_len}
    config = load_config(None, {"model": model, "optimizer.name": "adamw", **rows})
    return Program(config, jax.devices()[:1]).compile_step().memory_analysis().temp_size_in_bytes


def test_no_float32_copy_of_a_bfloat16_table_is_kept_or_summed_over_no_devices():
    model = {"width": WIDTH, "layers": 1, "hidden": WIDTH, "vocab_size": 5000, "dtype": "bfloat16"}
    settings = {"optimizer": {"name": "adamw", "master_weights": True}, "microbatches": 2}
    config = load_config(None, {"model": model, "seq_len": 8, "mesh.fsdp": 2, **settings})
    text = Program(config, jax.devices()[:2]).compile_step().as_text()
    table = r"f32\[(5000,16|16,5000)\]"
    assert not re.search(rf"{table}.* all-reduce\(", text)
    loops = [line.partition(" while(")[0] for line in text.splitlines() if " while(" in line]
    assert max(len(re.findall(table, loop)) for loop in loops) == 2  # The gradients' sums.


def test_longer_rows_take_no_more_memory():
    assert temporaries(2048, 2**15) <= 1.15 * temporaries(512, 2**15)


def test_a_larger_vocabulary_costs_little_more_than_its_gradients():
    added_weights = 2 * (2**17 - 2**15) * WIDTH * 4
    assert temporaries(512, 2**17) - temporaries(512, 2**15) <= 2 * added_weights
