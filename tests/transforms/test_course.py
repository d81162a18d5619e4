"""The course of a run: the schedule, looking ahead, and the mean of the last weights."""

import jax
import numpy as np
import pytest

import muon_optax as mx
from tests.truth import normal

pytestmark = pytest.mark.usefixtures("quick_compiles")


@pytest.mark.parametrize("last", [1, 4, 10, 15])
def test_the_last_update_lands_on_the_mean_and_no_other_changes(last):
    tx, moves = mx.average_weights(10, last), normal((12, 5))
    _, actual = jax.lax.scan(lambda s, u: tx.update(u, s)[::-1], tx.init(moves[0]), moves)
    wanted = np.cumsum(moves[:10], axis=0, dtype=np.float64)[-last:].mean(0)
    np.testing.assert_allclose(actual[:10].sum(0), wanted, atol=1e-5)
    np.testing.assert_array_equal(np.delete(actual, 9, 0), np.delete(moves, 9, 0))


def test_ema_nesterov_takes_gradients_ahead_and_ends_on_the_weights_themselves():
    curvature, start = np.float32([1, 0.1, 0.01]), np.ones(3, np.float32)
    x, trend = np.float64(start), 0
    for t in range(20):
        ahead = x + (0.04 * (t - 1) * trend if 3 < t <= 15 else 0)
        moved = ahead - 0.1 * curvature * ahead
        x, trend = moved, 0.8 * trend + 0.2 * (moved - x)
    tx = mx.ema_nesterov(lambda t: 0.04 * t, 20, decay=0.8)

    def step(carry, _):
        update, state = tx.update(-0.1 * curvature * carry[0], carry[1])
        return (carry[0] + update, state), None

    np.testing.assert_allclose(
        jax.lax.scan(step, (start, tx.init(start)), length=20)[0][0], x, 1e-5
    )
    with pytest.raises(ValueError, match=r"lookahead must be .*below 1"):
        mx.ema_nesterov(1.0, 20)


@pytest.mark.parametrize(("shape", "power"), [("linear", 1), ("sqrt", 0.5)])
def test_the_schedule(shape, power):
    schedule = mx.wsd_schedule(
        2, 9, warmup_steps=3, decay_steps=4, shape=shape, final_fraction=0.25
    )
    fall = 2 - 1.5 * (np.array([0, 1, 2, 3, 4, 4]) / 4) ** power
    with jax.numpy_dtype_promotion("standard"):
        np.testing.assert_allclose(schedule(np.arange(11)), [0.5, 1, 1.5, 2, 2, *fall], rtol=1e-6)


def test_bad_lengths_are_refused():
    with pytest.raises(ValueError, match=r"must fit in steps \(9\)"):
        mx.wsd_schedule(1.0, 9, warmup_steps=5, decay_steps=5)
    with pytest.raises(ValueError, match="last must be an integer of at least 1"):
        mx.average_weights(10, 0)
