import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import muon_optax as mx
from muon_optax.transforms.master_weights import high_half, join_halves, remainder
from tests.truth import normal

SHAPES = {"qkv": (8, 24), "embedding": (10, 8), "bias": (24,)}
LOWS = np.array([0, 1, 0x7FFE, 0x7FFF, 0x8000, 0x8001, 0xFFFE, 0xFFFF], np.uint32)
EVERY = ((np.arange(2**16, dtype=np.uint32) << 16)[:, None] | LOWS).ravel().view(np.float32)


def bits(x):
    x = np.asarray(x)
    return x.view(f"uint{8 * x.itemsize}")


@jax.jit
def apply(params, updates):
    with jax.numpy_dtype_promotion("standard"):
        return optax.apply_updates(params, updates)


def test_split_and_join_are_exact_inverses_on_every_high_half():
    high = jax.jit(high_half)(EVERY)
    low = jax.jit(remainder)(EVERY, high)
    joined, nan = np.asarray(jax.jit(join_halves)(high, low)), np.isnan(EVERY)
    np.testing.assert_array_equal(bits(joined)[~nan], bits(EVERY)[~nan])
    wanted_low, wanted_high = EVERY.view(np.int16).reshape(-1, 2)[~nan].T
    np.testing.assert_array_equal(np.asarray(low)[~nan], wanted_low)
    np.testing.assert_array_equal(bits(high)[~nan].view(np.int16), wanted_high + (wanted_low < 0))
    assert np.isnan(joined[nan]).all()
    assert np.isnan(np.asarray(high, np.float32)[nan]).all()


def test_a_stale_remainder_neither_makes_a_nan_nor_hides_one():
    high = (bits(EVERY) >> 16).astype(np.uint16).view(jnp.bfloat16)
    joined = np.asarray(join_halves(high, bits(EVERY).astype(np.uint16).view(np.int16)))
    np.testing.assert_array_equal(np.isnan(joined), np.isnan(high.astype(np.float32)))


def optimizer():
    clip = mx.qk_clip({"a": mx.Heads.fused("qkv", 2, 4)}, threshold=1.0, every=50)
    return optax.chain(mx.muon(1e-3, weight_decay=0.1), clip)


def gradients(count):
    for seed in range(1, count + 1):
        grads = normal(SHAPES, seed, jnp.bfloat16)
        if seed % 97 == 0:
            grads["bias"][0] = np.nan
        yield grads


LOGITS = {"a": np.array([1.5, 0.5], np.float32)}


@functools.partial(jax.jit, static_argnums=0)
def step(tx, params, state, grads):
    updates, state = tx.update(grads, state, params, max_logits=LOGITS)
    return apply(params, updates), state


def train(tx, params, state, dtype, count):
    for grads in gradients(count):
        params, state = step(tx, params, state, jax.tree.map(lambda g: g.astype(dtype), grads))
    return params, state


FLOAT32 = mx.skip_bad_steps(optimizer())


def float32_run(start):
    return train(FLOAT32, start, FLOAT32.init(start), np.float32, 400)[0]


def test_hundreds_of_steps_follow_the_float32_run_bit_for_bit():
    start, tx = normal(SHAPES), mx.skip_bad_steps(mx.with_master_weights(optimizer()))
    params, state = mx.load_masters(start, tx.init(optax.tree.cast(start, jnp.bfloat16)))
    jax.tree.map(np.testing.assert_array_equal, mx.read_masters(params, state), start)
    params, state = train(tx, params, state, jnp.bfloat16, 400)
    assert mx.metrics(state)["skipped_steps"] == 4
    assert {p.dtype for p in params.values()} == {jnp.dtype(jnp.bfloat16)}
    for leaf, wanted in float32_run(start).items():
        np.testing.assert_array_equal(bits(mx.read_masters(params, state)[leaf]), bits(wanted))


def test_the_same_through_nnx_optimizer():
    start = normal(SHAPES, dtype=jnp.bfloat16)
    model = nnx.Dict(jax.tree.map(lambda x: nnx.Param(jnp.asarray(x)), start))
    opt = nnx.Optimizer(
        model, mx.skip_bad_steps(mx.with_master_weights(optimizer())), wrt=nnx.Param
    )
    update = nnx.jit(lambda model, opt, g: opt.update(model, g, max_logits=LOGITS))
    with jax.numpy_dtype_promotion("standard"):
        for grads in gradients(400):
            update(model, opt, nnx.State(jax.tree.map(nnx.Param, grads)))
    masters = nnx.to_pure_dict(mx.read_masters(nnx.state(model), opt.opt_state))
    assert mx.metrics(opt.opt_state)["skipped_steps"] == 4
    for leaf, wanted in float32_run(jax.tree.map(np.float32, start)).items():
        np.testing.assert_array_equal(bits(masters[leaf]), bits(wanted))


def one_step(start, update):
    tx = mx.with_master_weights(optax.identity())
    params, state = mx.load_masters(start, tx.init(start.astype(jnp.bfloat16)))
    updates, state = jax.jit(tx.update)(update, state, params)
    params = apply(params, updates)
    return np.asarray(params, np.float32), np.asarray(mx.read_masters(params, state))


def test_a_weight_that_all_but_vanishes_agrees_with_its_remainder():
    start = normal((4096,))
    update = (-start * (1 - 2.0 ** -np.linspace(10, 26, 4096))).astype(np.float32)
    weights, masters = one_step(start, update)
    np.testing.assert_array_equal(np.asarray(high_half(masters), np.float32), weights)
    assert (np.abs(masters - (start + update)) <= np.abs(start) * 2.0**-22).all()


def test_non_finite_updates_reach_the_weights():
    odd_nan = np.array([0x7FFFFFFF], np.uint32).view(np.float32)[0]
    start = np.array([1, 1, np.inf, -0.0], np.float32)
    for result in one_step(start, np.array([odd_nan, np.inf, 1, -0.0], np.float32)):
        np.testing.assert_array_equal(result, [np.nan, np.inf, np.inf, 0])


def test_other_leaves_pass_through_and_cost_nothing():
    params = {"a": jnp.ones(3, jnp.bfloat16), "b": jnp.ones(5, jnp.float16), "c": jnp.ones(7)}
    tx = mx.with_master_weights(optax.scale(2.0))
    updates, state = tx.update(params, tx.init(params), params)
    assert [(x.dtype, x.size) for x in jax.tree.leaves(state)] == [(jnp.int16, 3)]
    assert [str(u.dtype) for u in updates.values()] == ["float32", "float16", "float32"]
    assert all((np.asarray(u) == 2).all() for u in updates.values())


def test_misuse_is_an_error():
    tx, wide = mx.with_master_weights(optax.identity()), {"w": jnp.ones(3)}
    half = optax.tree.cast(wide, jnp.bfloat16)
    with pytest.raises(ValueError, match="'w' is bfloat16 in only one"):
        tx.update(half, tx.init(wide), half)
    with pytest.raises(ValueError, match="needs the weights"):
        tx.update(half, tx.init(half))
    with pytest.raises(ValueError, match="has no masters"):
        mx.read_masters(half, optax.identity().init(half))


def test_optax_adamw_follows_its_float32_run_on_float32_gradients():
    start, plain = normal(SHAPES, dtype=jnp.bfloat16), optax.adamw(1e-3)
    tx, wide = mx.with_master_weights(plain), jax.tree.map(np.float32, start)
    with jax.numpy_dtype_promotion("standard"):
        masters = mx.read_masters(*train(tx, start, tx.init(start), np.float32, 90))
        wanted, _ = train(plain, wide, plain.init(wide), np.float32, 90)
    jax.tree.map(np.testing.assert_array_equal, masters, wanted)
