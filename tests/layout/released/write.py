"""Writes `state.msgpack`. It was run with release 0.1.0 on the path, and works with no other."""

from pathlib import Path

import jax
import numpy as np
from flax import serialization

import muon_optax as mx

SHAPES = {
    "block/conv/kernel": (3, 3, 8, 8),  # Muon in every release.
    "block/dwconv/kernel": (3, 3, 1, 8),  # Muon in 0.1.0; a depthwise convolution.
    "fc/kernel": (8, 5),  # Muon in 0.1.0; the classifier.
    "fc/bias": (5,),
    "h/attn/c_attn/weight": (8, 24),
    "h/attn/c_attn/bias": (24,),
    "h/attn/c_proj/weight": (8, 8),  # Read transposed by 0.1.0.
    "h/attn/c_proj/bias": (8,),
    "h/attn/position_bias_mlp/0/weight": (8, 6),  # Adam in 0.1.0; a hidden matrix.
}
OPTIONS = {"normuon": True, "max_norm": None, "newton_schulz": mx.NewtonSchulz(dtype="float32")}


def gradients(step):
    rng = np.random.default_rng(step)
    return {path: rng.standard_normal(shape, np.float32) for path, shape in SHAPES.items()}


def optimizer(layout=None):
    return mx.muon(lambda step: 0.1 / (1 + step), layout, **OPTIONS)


if __name__ == "__main__":
    tx, params = optimizer(), gradients(0)
    state, update = tx.init(params), jax.jit(tx.update)
    for step in range(1, 21):
        _, state = update(gradients(step), state, params)
    stored = {"state": state, "next_updates": update(gradients(21), state, params)[0]}
    Path(__file__).with_name("state.msgpack").write_bytes(serialization.to_bytes(stored))
