import jax
import numpy as np
import pytest

import muon_optax as mx
from tests.truth import normal

pytestmark = pytest.mark.usefixtures("quick_compiles")

TAU = 10.0
X = normal((12, 6), 9).astype(np.float64)  # Twelve positions, six wide.


def project(params, name):
    """`[layers, positions, outputs]`."""
    p = params[name]
    kernel = p["weight"].swapaxes(1, 2) if "weight" in p else p["kernel"].reshape(2, 6, -1)
    return X @ kernel + (p["bias"].reshape(2, 1, -1) if "bias" in p else 0)


def heads(x, count):
    return x.reshape(2, 12, count, -1)


def separate(params):
    return heads(project(params, "q"), 4), heads(project(params, "k"), 2), None


def contiguous(params):
    q, k, v = np.split(project(params, "qkv"), [12, 18], axis=-1)
    return heads(q, 4), heads(k, 2), v


def interleaved(params):
    q, k, v = np.split(heads(project(params, "qkv"), 2), [6, 9], axis=-1)
    return heads(q, 4), k, v


def multi_head(params):
    return np.split(heads(project(params, "qkv"), 4), 3, axis=-1)


def latent(params):
    k_nope, v = np.split(heads(project(params, "kv_b"), 4), [3], axis=-1)
    k_rope = np.broadcast_to(heads(project(params, "kv_a"), 1), (2, 12, 4, 2))
    return heads(project(params, "q_b"), 4), np.concatenate([k_nope, k_rope], axis=-1), v


def dense(*outputs):
    return {"kernel": (2, 6, *outputs), "bias": (2, *outputs)}


FUSED = {"qkv": dense(24)}
LAYERS = {
    "separate": (
        {"q": dense(4, 3), "k": dense(2, 3)},
        mx.Heads.separate("q/kernel", "k/kernel", 4, 3, 2),
        separate,
    ),
    "outputs first": (
        {"q": {"weight": (2, 12, 6), "bias": (2, 12)}, "k": {"weight": (2, 6, 6)}},
        mx.Heads.separate("q/weight", "k/weight", 4, 3, 2),
        separate,
    ),
    "contiguous": (FUSED, mx.Heads.fused("*kernel", 4, 3, 2), contiguous),
    "interleaved": (FUSED, mx.Heads.fused("*kernel", 4, 3, 2, interleaved=True), interleaved),
    "multi-head": (FUSED, mx.Heads.fused("*kernel", 4, 2, interleaved=True), multi_head),
    "latent": (
        {"q_b": dense(20), "kv_b": dense(28), "kv_a": dense(2)},
        mx.Heads.mla("q_b/kernel", "kv_b/kernel", 4, nope=3, rope=2, v=4),
        latent,
    ),
}


def max_logits(q, k):
    k = np.repeat(k, q.shape[2] // k.shape[2], axis=2)
    return np.einsum("lihd,ljhd->lhij", q, k).max(axis=(2, 3))


def clip(tx, params, logits, updates=None, state=None):
    updates = jax.tree.map(np.zeros_like, params) if updates is None else updates
    state = tx.init(params) if state is None else state
    updates, state = jax.jit(tx.update)(updates, state, params, max_logits={"a": logits})
    return jax.tree.map(lambda p, u: p + np.asarray(u), params, updates), state


@pytest.mark.parametrize("name", LAYERS)
def test_recomputed_logits_are_at_most_the_threshold(name):
    shapes, where, attend = LAYERS[name]
    params = normal(shapes)
    q, k, v = attend(params)
    before = max_logits(q, k)
    tau = float(np.median(before))
    clipped, state = clip(mx.qk_clip({"a": where}, threshold=tau, alpha=0.3), params, before)
    new_q, new_k, new_v = attend(clipped)
    groups = k.shape[2]
    largest = np.repeat(before.reshape(2, groups, -1).max(-1), 4 // groups, axis=-1)
    gamma = np.minimum(1, tau / largest)
    np.testing.assert_allclose(max_logits(new_q, new_k), gamma * before, rtol=1e-5)
    assert max_logits(new_q, new_k).max() == pytest.approx(tau, rel=1e-5)
    share = gamma[:, None, :] ** (0.5 if name == "latent" else 0.3)
    np.testing.assert_allclose(new_q[..., 0], share * q[..., 0], atol=1e-5)
    np.testing.assert_array_equal(new_v, v)
    assert mx.metrics(state)["max_logit"] == pytest.approx(before.max())


ONE = {"a": mx.Heads.fused("w", 4, 1)}
WEIGHTS = {"w": np.ones((2, 12), np.float32)}


def test_it_scales_the_weights_after_the_step_and_ignores_small_logits():
    logits = np.array([4 * TAU, 0, -5, -np.inf])
    clipped, _ = clip(mx.qk_clip(ONE, threshold=TAU), WEIGHTS, logits, updates=WEIGHTS)
    np.testing.assert_allclose(clipped["w"][0], [1, 2, 2, 2, 1, 2, 2, 2, 2, 2, 2, 2], rtol=1e-6)


def test_non_finite_logits_are_not_hidden():
    clipped, _ = clip(mx.qk_clip(ONE), WEIGHTS, np.array([np.nan, np.inf, 1, 1]))
    assert np.flatnonzero(np.isnan(clipped["w"][0])).tolist() == [0, 1, 4, 5]


def test_warm_up_and_interval():
    tx, state, acted = mx.qk_clip(ONE, threshold=TAU, warmup_steps=2, every=3), None, []
    for _ in range(7):
        clipped, state = clip(tx, WEIGHTS, np.full(4, 40.0), state=state)
        acted.append(bool(clipped["w"][0, 0] != 1))
    assert np.flatnonzero(acted).tolist() == [2, 5]


@pytest.mark.parametrize(
    ("where", "logits", "message"),
    [
        (mx.Heads.fused("*kernel", 4, 2), None, r"needs tx.update.*\['a'\]"),
        (mx.Heads.fused("*kernel", 4, 2), {"b": np.ones((2, 4))}, r"\['a'\], got \['b'\]"),
        (mx.Heads.fused("*kernel", 4, 2), {"a": np.ones((2, 3))}, r"shape \(2, 3\)"),
        (mx.Heads.fused("*kernel", 4, 2), {"a": np.ones(4)}, r"needs \[layers, heads\]"),
        (mx.Heads.fused("*kernel", 4, 3), {"a": np.ones((2, 4))}, "does not hold 36 outputs"),
        (mx.Heads.fused("qkv*", 4, 2), None, "must match one kernel"),
        (mx.Heads.fused("kernel", 4, 2), None, "matches no leaf"),
        (mx.Heads.separate("*kernel", "qkv/kernel", 4, 6), None, "named twice"),
    ],
)
def test_mistakes_are_errors(where, logits, message):
    tx, params = mx.qk_clip({"a": where}), normal(FUSED)
    with pytest.raises(ValueError, match=message):
        tx.update(params, tx.init(params), params, max_logits=logits)


def test_forgotten_key_heads_are_an_error():
    params = normal({"q": (6, 16), "k": (6, 8)})  # Two key heads of 4 would also be four of 2.
    with pytest.raises(ValueError, match=r"'k'.*does not hold 16 outputs"):
        clip(mx.qk_clip({"a": mx.Heads.separate("q", "k", 4, 4)}), params, np.ones(4))


@pytest.mark.parametrize(
    ("kernel", "bias", "shape"),
    [
        ("wqkv", "bqkv", (2, 12)),
        ("attn.in_proj_weight", "attn.in_proj_bias", (12, 2)),
        ("c_attn/kernel", "c_attn/bias", (12, 2)),  # Hugging Face's GPT-2, in Flax
        ("c_attn.weight", "c_attn.bias", (2, 12)),  # and in PyTorch.
    ],
)
def test_biases_are_found_under_their_usual_names(kernel, bias, shape):
    params = {kernel: np.ones(shape, np.float32), bias: np.ones(12, np.float32)}
    tx = mx.qk_clip({"a": mx.Heads.fused(kernel, 4, 1)}, threshold=TAU)
    clipped, _ = clip(tx, params, np.array([4 * TAU, 0, 0, 0]))
    for outputs in (clipped[bias], clipped[kernel].mean(shape.index(2))):
        np.testing.assert_allclose(outputs, [0.5, 1, 1, 1] * 2 + [1] * 4)


@pytest.mark.parametrize("option", [{"alpha": 2}, {"every": 0}, {"threshold": 0}])
def test_bad_options(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        mx.qk_clip(ONE, **option)


def test_the_derivative_is_right_beside_a_logit_of_zero():
    tx = mx.qk_clip(ONE, threshold=TAU)

    def total(logits):
        return tx.update(WEIGHTS, tx.init(WEIGHTS), WEIGHTS, max_logits={"a": logits})[0]["w"].sum()

    slope = jax.jit(jax.grad(total))(np.float32([4 * TAU, 0, -5, -np.inf]))
    np.testing.assert_allclose(slope, [-0.5 / TAU, 0, 0, 0], rtol=1e-5)  # Of 8·√(τ/S).


def test_an_eager_step_compiles_only_once(caplog):
    tx, logits = mx.qk_clip(ONE), {"a": np.full(4, 400.0, np.float32)}
    _, state = tx.update(WEIGHTS, tx.init(WEIGHTS), WEIGHTS, max_logits=logits)
    with jax.log_compiles():
        tx.update(WEIGHTS, state, WEIGHTS, max_logits=logits)
    assert "Compiling" not in caplog.text
