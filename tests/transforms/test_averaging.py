"""The end of a run: the schedule's decay, and the mean of the last weights."""

import jax
import numpy as np
import pytest

import muon_optax as mx
from tests.truth import normal


@pytest.mark.parametrize("last", [1, 4, 10, 15])
def test_the_last_update_lands_on_the_mean_and_no_other_changes(last):
    tx, moves = mx.average_weights(10, last), normal((12, 5))
    _, actual = jax.lax.scan(lambda s, u: tx.update(u, s)[::-1], tx.init(moves[0]), moves)
    wanted = np.cumsum(moves[:10], axis=0, dtype=np.float64)[-last:].mean(0)
    np.testing.assert_allclose(actual[:10].sum(0), wanted, atol=1e-5)
    np.testing.assert_array_equal(np.delete(actual, 9, 0), np.delete(moves, 9, 0))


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
