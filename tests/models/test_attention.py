"""Each form of attention against float64 NumPy, and the choice among them."""

import functools
import logging

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from muon_optax.models import sharding
from muon_optax.models.attention import blockwise, forms
from muon_optax.models.attention.plain import Mask
from tests.models.helpers import make_mesh, softmax

pytestmark = pytest.mark.usefixtures("quick_compiles")

CAUSAL = Mask(causal=True)
# Query heads, key heads, key features, value features and the mask.
CASES = {
    "gqa": (4, 2, 16, 16, CAUSAL),
    "mla_both_ways": (2, 2, 24, 8, Mask(causal=False)),
    "window": (2, 1, 8, 8, Mask(causal=True, window=130)),
}
# Documents that start and end inside blocks, a block of nothing but padding, and a whole row.
TIME = 301
PACKED = np.stack([np.repeat([1, 2, 3, 0], [40, 150, 60, 51]), np.ones(TIME)]).astype(np.int32)


def draw(ids, heads, key_heads, features, values):
    """Q, K, V, and a cotangent for the output that is zero at padding."""
    rng = np.random.default_rng(0)
    shapes = [(heads, features), (key_heads, features), (key_heads, values), (heads, values)]
    *qkv, cotangent = (rng.normal(size=(*ids.shape, *s)).astype(np.float32) for s in shapes)
    return [*qkv, cotangent * (ids != 0)[..., None, None]]


def by_hand(q, k, v, d_out, ids, mask):
    """The output, its three gradients and each head's largest logit, in float64."""
    group, scale = q.shape[2] // k.shape[2], q.shape[-1] ** -0.5
    q, d_out = (np.float64(x).swapaxes(1, 2) for x in (q, d_out))
    k, v = (np.float64(x).repeat(group, 2).swapaxes(1, 2) for x in (k, v))
    time = ids.shape[1]
    seen = ids[:, :, None] == ids[:, None]
    if mask.causal:
        seen &= np.tri(time, dtype=bool) & ~np.tri(time, k=-(mask.window or time), dtype=bool)
    logits = np.where(seen[:, None], scale * q @ k.mT, -np.inf)
    p, dp = softmax(logits), d_out @ v.mT
    ds = scale * p * (dp - (p * dp).sum(-1, keepdims=True))
    real = (ids != 0)[:, None, :, None]
    dk, dv = (x.reshape(len(x), -1, group, *x.shape[2:]).sum(2) for x in (ds.mT @ q, p.mT @ d_out))
    arrays = [x.swapaxes(1, 2) for x in (p @ v * real, ds @ k, dk, dv)]
    return [*arrays, np.where(real, logits, -np.inf).max((0, 2, 3))]


@functools.partial(jax.jit, static_argnames=("mask", "form"))
def by_form(q, k, v, d_out, ids, mask, form, report=True):
    attend = functools.partial(forms.attend, segment_ids=ids, mask=mask, form=form, report=report)
    out, backward, largest = jax.vjp(attend, q, k, v, has_aux=True)
    return [out * (ids != 0)[..., None, None], *backward(d_out), largest]


def assert_agree(got, wanted, atol=3e-5):
    for name, a, b in zip(("out", "dq", "dk", "dv", "largest"), got, wanted, strict=True):
        np.testing.assert_allclose(np.float32(a), b, atol=atol, err_msg=name)


def on(platform, monkeypatch):
    """Traces as if for `platform`, with JAX's own attention standing in for cuDNN's."""
    real = jax.nn.dot_product_attention

    def stand_in(q, k, v, *, implementation=None, **options):
        assert implementation is None or (q.shape[1] % 2 == 0 and q.dtype == jnp.bfloat16)
        return real(q, k, v, **options)

    monkeypatch.setattr(jax.nn, "dot_product_attention", stand_in)
    monkeypatch.setattr(forms.cudnn, "platform", lambda: platform)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("form", ["plain", "blockwise", "splash"])
def test_a_form_matches_float64(form, case):
    *sizes, mask = CASES[case]
    arrays = draw(PACKED, *sizes)
    assert_agree(by_form(*arrays, PACKED, mask, form), by_hand(*arrays, PACKED, mask))


@pytest.mark.parametrize("form", ["blockwise", "cudnn"])
def test_bf16_stays_near_float64(form, monkeypatch):
    on("gpu", monkeypatch)
    mask = CASES["window"][-1]
    arrays = [x.astype(jnp.bfloat16) for x in draw(PACKED, 2, 1, 16, 8)]
    got, wanted = by_form(*arrays, PACKED, mask, form), by_hand(*arrays, PACKED, mask)
    assert_agree(got, wanted, atol=0.05)
    np.testing.assert_allclose(got[-1], wanted[-1], rtol=1e-6)


@settings(max_examples=15)
@given(st.lists(st.tuples(st.integers(0, 4), st.integers(1, 200)), min_size=1, max_size=8))
def test_blockwise_follows_any_segment_ids(runs):
    """Ids may come in any order, and come back, with padding anywhere."""
    ids = PACKED.copy()
    ids[0] = np.resize(np.repeat(*zip(*runs, strict=True)), TIME)
    *sizes, mask = CASES["mla_both_ways"]
    arrays = draw(ids, *sizes)
    assert_agree(by_form(*arrays, ids, mask, "blockwise"), by_hand(*arrays, ids, mask))


def test_blockwise_skips_the_blocks_that_are_wholly_hidden():
    ids = np.repeat([1, 2, 0], [256, 512, 256]).astype(np.int32)[None]
    q = jnp.zeros((1, 1024, 1, 2))
    row = jax.tree.map(lambda x: x[0], blockwise._in_blocks(q, q, q, ids))

    def visits(mask):
        count = jax.vmap(lambda i: row.over_keys(mask, i, lambda j, n: n + 1, 0))
        return jax.jit(count)(np.arange(8)).tolist()

    assert visits(Mask(causal=False)) == [2, 2, 4, 4, 4, 4, 0, 0]
    assert visits(CAUSAL) == [1, 2, 1, 2, 3, 4, 0, 0]
    assert visits(Mask(causal=True, window=129)) == [1, 2, 1, 2, 2, 2, 0, 0]
    assert visits(Mask(causal=True, window=130)) == [1, 2, 1, 2, 3, 3, 0, 0]


def test_a_kernel_skips_its_second_pass_on_a_step_that_does_not_clip():
    *sizes, mask = CASES["gqa"]
    arguments = (*draw(PACKED, *sizes), PACKED, mask, "splash")
    *clipping, largest = by_form(*arguments, np.True_)
    *resting, nothing = by_form(*arguments, np.False_)
    np.testing.assert_allclose(largest, by_hand(*arguments[:-1])[-1], atol=1e-5)
    np.testing.assert_array_equal(nothing, 0)
    jax.tree.map(np.testing.assert_array_equal, clipping, resting)


@pytest.mark.parametrize("form", ["blockwise", "splash"])
def test_a_mesh_changes_nothing(form):
    """Four devices share out the four heads, so each key head is needed on two."""
    *sizes, mask = CASES["gqa"]
    ids = PACKED[:, 130:270]
    arrays = draw(ids, *sizes)
    with jax.set_mesh(make_mesh(fsdp=2, context=2, tensor=2)):
        assert_agree(by_form(*arrays, ids, mask, form), by_hand(*arrays, ids, mask))


@pytest.mark.parametrize(
    ("sizes", "mask", "mesh"),
    [
        ((8, 2, 128, 128), CAUSAL, {"fsdp": 2, "context": 2, "tensor": 2}),
        ((2, 2, 192, 128), Mask(causal=False), {}),
        ((2, 1, 64, 64), Mask(causal=True, window=600), {}),
    ],
)
def test_splash_lowers_to_tpu_kernels(sizes, mask, mesh, monkeypatch):
    monkeypatch.setattr(forms.splash, "platform", lambda: "tpu")
    ids = np.ones((2, 2048), np.int32)
    arrays = [jax.ShapeDtypeStruct(x.shape, jnp.bfloat16) for x in draw(ids, *sizes)]
    with jax.set_mesh(make_mesh(**mesh)):
        exported = jax.export.export(by_form, platforms=["tpu"])(*arrays, ids, mask, "splash")
    module = exported.mlir_module()
    assert module.count("@tpu_custom_call") == 3  # Forward, dq and dkv.
    assert "2048x2048" not in module


@pytest.fixture
def chosen(caplog, monkeypatch):
    """What the log says of `auto` on a kind of device, for which this CPU stands in."""
    caplog.set_level(logging.INFO, "muon_optax")
    monkeypatch.setattr(logging.getLogger("muon_optax"), "propagate", True)
    devices = jax.local_devices()
    monkeypatch.setattr(jax, "local_devices", lambda backend: devices)

    def chosen(platform, time=160, dtype=jnp.bfloat16, form="auto"):
        on(platform, monkeypatch)
        monkeypatch.setattr(sharding, "platform", lambda: platform)
        forms._logged.cache_clear()
        forms.self_check.cache_clear()
        q, ids = jax.ShapeDtypeStruct((2, time, 2, 8), dtype), np.ones((2, time), np.int32)
        attend = functools.partial(forms.attend, segment_ids=ids, mask=CAUSAL, form=form)
        with jax.set_mesh(make_mesh(data=2)):
            jax.eval_shape(attend, q, q, q)
        return caplog.messages[-1]

    yield chosen
    forms.self_check.cache_clear()


def test_auto_takes_a_kernel_that_agrees(chosen):
    assert chosen("tpu").startswith("attention: splash, which agrees")
    assert chosen("gpu").startswith("attention: cudnn, which agrees")
    assert chosen("cpu").startswith("attention: blockwise")
    assert chosen("tpu", time=128).startswith("attention: plain")
    assert "blockwise, and not cudnn: it needs dtype bfloat16" in chosen("gpu", dtype=jnp.float32)
    assert "blockwise, and not cudnn: its mask would be too large" in chosen("gpu", time=8320)
    with pytest.raises(ValueError, match='"cudnn" cannot run: it needs a GPU'):
        chosen("cpu", form="cudnn")


def ignores_documents(q, k, v, ids, mask, report):
    return forms.plain.attend(q, k, v, jnp.ones_like(ids), mask, report)


def loses_a_gradient(q, k, v, ids, mask, report):
    return forms.plain.attend(q, jax.lax.stop_gradient(k), v, ids, mask, report)


def gives_nan(q, k, v, ids, mask, report):
    return q * jnp.nan, None


def crashes(*arguments):
    raise NotImplementedError("no such head size\nand a long trace")


@pytest.mark.parametrize("kernel", [ignores_documents, loses_a_gradient, gives_nan, crashes])
def test_auto_leaves_a_kernel_that_is_wrong(kernel, chosen, monkeypatch):
    monkeypatch.setattr(forms.splash, "attend", kernel)
    message = chosen("tpu")
    assert message.startswith("attention: blockwise, and not splash: it ")
    assert message.endswith("no such head size" if kernel is crashes else "from the plain form")
