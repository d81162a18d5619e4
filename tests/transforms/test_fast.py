import jax
import numpy as np
import optax
import pytest

import muon_optax as mx
from tests.truth import normal

pytestmark = pytest.mark.usefixtures("quick_compiles")

PARAMS = normal({"up": (8, 20), "down": (20, 8), "embedding": (12, 8), "lm_head": (8, 12)})
PARAMS |= normal({"bias": (20,)})


def moves(tx, steps=1):
    """Each step's share of its norm for `up`, and for Adam's leaves the mean size of an entry."""
    grads = normal(jax.tree.map(np.shape, PARAMS), 1)
    _, u = jax.lax.scan(
        lambda s, _: tx.update(grads, s, PARAMS)[::-1], tx.init(PARAMS), None, steps
    )
    sizes = {leaf: np.abs(x).reshape(steps, -1).mean(1) for leaf, x in u.items()}
    return sizes | {"up": np.linalg.norm(u["up"], axis=(1, 2)) / np.linalg.norm(PARAMS["up"])}


def test_every_rate_follows_the_schedule_and_ends_with_the_run():
    actual = moves(
        mx.fast_muon(8, {"down": mx.AUX}, warmup_steps=3, lookahead=0, weight_decay=0.0), 9
    )
    rate = 8**-0.5 * np.array([0.25, 0.5, 0.75, 1, 0.8, 0.6, 0.4, 0.2, 0])
    multiples = {"up": 1, "embedding": 2.8, "lm_head": 0.09, "bias": 0.18, "down": 0.09}
    for leaf, multiple in multiples.items():
        np.testing.assert_allclose(
            actual[leaf], multiple * rate, rtol=0.05 if leaf == "up" else 1e-3, atol=1e-7
        )


def test_the_users_rates_take_precedence():
    rates = {"aux_learning_rate": 0.5, "head_learning_rate": optax.constant_schedule(2.0)}
    actual = moves(mx.fast_muon(2, learning_rate=0.01, lookahead=0, weight_decay=0.0, **rates), 2)
    wanted = {"up": [0.01, 0.005], "embedding": [0.5, 0.25], "bias": [0.5, 0.25], "lm_head": [2, 2]}
    for leaf, sizes in wanted.items():
        np.testing.assert_allclose(actual[leaf], sizes, rtol=0.02)


def test_a_rate_in_place_of_the_length_is_refused():
    with pytest.raises((TypeError, ValueError), match="steps must be an integer"):
        mx.fast_muon(3e-3)
    with pytest.raises(TypeError, match="its own schedule"):
        mx.fast_muon(10, learning_rate=optax.constant_schedule(0.1))
