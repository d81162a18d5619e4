"""The settings of docs/migration.md, against the live implementations."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import muon_optax as mx
from tests.truth import error, normal

pytestmark = pytest.mark.usefixtures("quick_compiles")

SHAPES = {"up": (16, 40), "down": (40, 16)}
OPTIONS = {"scale": "muon_reference", "newton_schulz": mx.NewtonSchulz("jordan", dtype=jnp.float32)}


def moved(tx):
    params = start = normal(SHAPES)
    state, update = tx.init(params), jax.jit(tx.update)
    for seed in (1, 2, 3):
        updates, state = update(normal(SHAPES, seed), state, params)
        params = optax.apply_updates(params, updates)
    return {leaf: params[leaf] - start[leaf] for leaf in SHAPES}


def test_optax():
    ours = moved(mx.muon(0.1, nesterov=False, weight_decay=0.1, **OPTIONS))
    with jax.numpy_dtype_promotion("standard"):
        theirs = moved(optax.contrib.muon(0.1, nesterov=False, weight_decay=0.1))
    assert all(error(ours[leaf], theirs[leaf]) < 1e-4 for leaf in SHAPES)


def test_pytorch():
    torch = pytest.importorskip("torch")
    start = normal(SHAPES)
    params = {leaf: torch.tensor(w.T.copy(), requires_grad=True) for leaf, w in start.items()}
    optimizer = torch.optim.Muon(params.values(), lr=0.1)
    for seed in (1, 2, 3):
        for leaf, g in normal(SHAPES, seed).items():
            params[leaf].grad = torch.tensor(np.ascontiguousarray(g.T))
        optimizer.step()
    for leaf, ours in moved(mx.muon(0.1, weight_decay=0.1, **OPTIONS)).items():
        assert error(ours, params[leaf].detach().numpy().T - start[leaf]) < 0.06
