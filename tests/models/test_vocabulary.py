"""The embedding and the chunked loss against float64 NumPy, on one device and on meshes."""

import jax
import numpy as np
import pytest
from flax import nnx

from muon_optax.models import Encoded, LanguageModel, vocabulary
from muon_optax.train.loss import language_loss
from tests.models.helpers import make_mesh, softmax

pytestmark = pytest.mark.usefixtures("quick_compiles")


class Bigram(nnx.Module):
    """The least that a `LanguageModel` can be."""

    def __init__(self, table, kernel):
        self.table, self.kernel = nnx.Param(table), nnx.Param(kernel)

    def encode(self, tokens, segment_ids, positions):
        return Encoded(vocabulary.look_up(self.table[...], tokens, self.table.dtype))

    def output_kernel(self):
        return self.kernel[...]


def problem(size, rows=4):
    rng = np.random.default_rng(0)
    inputs, targets = rng.integers(0, size, (2, rows, 6), np.int32)
    # The ends of the vocabulary, of its halves and of a chunk.
    edges = np.array([0, 2047, 2048, size // 2 - 1, size // 2, size - 1]) % size
    inputs[0], targets[1] = edges, edges
    weights = rng.integers(0, 3, targets.shape).astype(np.float32)
    weights[:2] += 1
    batch = {"inputs": inputs, "targets": targets, "weights": weights}
    table, kernel = (rng.normal(size=s).astype(np.float32) for s in [(size, 8), (8, size)])
    return table, kernel, batch | {"segment_ids": None, "positions": None}


def by_hand(table, kernel, batch, z_loss):
    """The loss, the squared logsumexps, and the gradients of the loss with its penalty."""
    inputs, targets, weights = (batch[name].ravel() for name in ("inputs", "targets", "weights"))
    hidden, kernel = np.float64(table)[inputs], np.float64(kernel)
    logits, each = hidden @ kernel, np.arange(len(targets))
    logsumexp = np.logaddexp.reduce(logits, axis=-1)
    d_logits = softmax(logits) * (1 + 2 * z_loss * logsumexp)[:, None]
    d_logits[each, targets] -= 1
    d_logits *= weights[:, None]
    d_table = np.zeros(table.shape)
    np.add.at(d_table, inputs, d_logits @ kernel.T)
    total = weights @ (logsumexp - logits[each, targets])
    return total, weights @ logsumexp**2, d_table, hidden.T @ d_logits


def ours(table, kernel, batch, z_loss):
    def objective(model):
        loss = language_loss(model, batch, z_loss=z_loss)
        return loss.total + loss.penalty, loss

    grads, loss = jax.grad(objective, has_aux=True)(Bigram(table, kernel))
    return loss.total, loss.metrics["z_loss"], grads.table[...], grads.kernel[...]


@pytest.mark.parametrize(
    ("size", "rows", "mesh"),
    [
        (300, 4, {}),
        (4096, 4, {}),
        (4801, 4, {}),
        (9000, 4, {"fsdp": 2, "context": 2, "tensor": 2}),
        (2200, 8, {"data": 2, "fsdp": 2, "expert": 2}),
        (2201, 3, {"fsdp": 2, "tensor": 2}),
    ],
    ids=["one_chunk", "whole_chunks", "a_remainder", "sharded", "batch_axes", "nothing_divides"],
)
def test_the_loss_and_its_gradients_match_float64(size, rows, mesh):
    arguments = (*problem(size, rows), 0.01)
    with jax.set_mesh(make_mesh(**mesh)):
        got = jax.jit(ours, static_argnums=3)(*arguments)
    for a, b in zip(got, by_hand(*arguments), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-5, atol=2e-5)


def test_bf16_weights_and_large_logits():
    table, kernel, batch = problem(4801)
    table, kernel = (x.astype(jax.numpy.bfloat16) for x in (30 * table, kernel))
    got = jax.jit(ours, static_argnums=3)(table, kernel, batch, 1e-4)
    wanted = by_hand(table, kernel, batch, 1e-4)
    assert got[0] == pytest.approx(wanted[0], rel=1e-5)
    for a, b in zip(got[2:], wanted[2:], strict=True):
        assert np.linalg.norm(np.float32(a) - b) < 0.01 * np.linalg.norm(b)


def test_two_methods_make_a_language_model():
    assert isinstance(Bigram(*problem(8)[:2]), LanguageModel)
    assert not isinstance(nnx.Module(), LanguageModel)
