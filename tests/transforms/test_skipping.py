import jax
import numpy as np
import optax
import pytest

import muon_optax as mx
from tests.truth import normal

pytestmark = pytest.mark.usefixtures("quick_compiles")

SHAPES = {"w": (4, 6), "bias": (6,)}


def as_bytes(tree):
    return [np.asarray(x).tobytes() for x in jax.tree.leaves(tree)]


def test_bad_steps_leave_no_trace_and_are_counted():
    inner = optax.MultiSteps(mx.muon(optax.linear_schedule(0.1, 0, 9), weight_decay=0.1), 2)
    tx = mx.skip_bad_steps(inner.gradient_transformation(), max_grad_norm=100.0)

    @jax.jit
    def step(params, state, grads):
        with jax.numpy_dtype_promotion("standard"):
            updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    start = normal(SHAPES)
    start["bias"][0] = -0.0
    params, state = clean = start, tx.init(start)
    for seed in range(4):
        for streak, bad in enumerate([np.nan, np.inf, 1e30], 1):
            grads = normal(SHAPES, seed)
            grads["w"][0, 0] = bad
            before = as_bytes((params, state.inner_state))
            params, state = step(params, state, grads)
            assert as_bytes((params, state.inner_state)) == before
            assert mx.metrics(state)["grad_norm"] == pytest.approx(bad, nan_ok=True)
            assert mx.metrics(state)["consecutive_skips"] == streak
        params, state = step(params, state, normal(SHAPES, seed))
        clean = step(*clean, normal(SHAPES, seed))
    assert as_bytes(params) == as_bytes(clean[0]) != as_bytes(start)
    assert mx.metrics(state) == mx.metrics(clean[1]) | {"skipped_steps": 12}


@pytest.mark.parametrize("inner", [mx.muon(0.1), optax.adam(0.1)], ids=["muon", "adam"])
def test_a_finite_gradient_that_could_overflow_the_state_is_skipped(inner):
    tx, params = mx.skip_bad_steps(inner), normal(SHAPES)
    state, update = tx.init(params), jax.jit(tx.update)
    for size, skipped in [(3e38, 1), (1e37, 2), (2e19, 3), (1e18, 3)]:
        grads = normal(SHAPES)
        grads["w"][0, 0] = size
        with jax.numpy_dtype_promotion("standard"):
            updates, state = update(grads, state, params)
        assert mx.metrics(state)["skipped_steps"] == skipped
        assert all(np.isfinite(x).all() for x in jax.tree.leaves((updates, state)))


def test_extra_arguments_reach_through_multi_steps():
    clip = mx.qk_clip({"a": mx.Heads.fused("w", 2, 1)}, threshold=1.0)
    tx, params = mx.skip_bad_steps(optax.MultiSteps(clip, 1)), normal(SHAPES)
    with jax.numpy_dtype_promotion("standard"):
        _, state = tx.update(params, tx.init(params), params, max_logits={"a": np.array([3, 4])})
    assert mx.metrics(state)["max_logit"] == 4
