"""Adam for the auxiliary leaves."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from muon_optax._common.paths import PyTree, flatten
from muon_optax.layout.routes import Layout, aux_leaves, check_layout
from muon_optax.transforms.options import beta, precise
from muon_optax.transforms.rounding import rounded
from muon_optax.transforms.state import Version, zeros_like


class AdamState(NamedTuple):
    """The step count, and float32 moments of the auxiliary leaves."""

    count: jax.Array  # type: ignore[assignment]
    mu: PyTree
    nu: PyTree
    v1: Version = ()


def scale_by_adam(
    layout: Layout,
    *,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.95,
    eps: ArrayLike = 1e-8,
    bias_correction: bool = True,
) -> optax.GradientTransformation:
    """Turns each auxiliary gradient into `m̂ / (√v̂ + eps)` (Kingma and Ba).

    The moments are float32, whatever the weights are. Muon's leaves pass through.

    Args:
        layout: The same layout as every other piece gets.
        b1: The decay rate of the first moment.
        b2: The decay rate of the second moment.
        eps: Added to the denominator.
        bias_correction: Whether to divide the moments by `1 − bᵗ`.
    """
    check_layout(layout)
    decay1, decay2, epsilon = beta("b1", b1), beta("b2", b2), precise("eps", eps)

    def init(params: PyTree) -> AdamState:
        leaves = flatten(params)
        aux = aux_leaves(leaves, layout)

        def zeros() -> PyTree:
            return leaves.only({path: zeros_like(p, jnp.float32) for path, p in aux.items()})

        return AdamState(jnp.zeros((), jnp.int32), zeros(), zeros())

    def update(updates: PyTree, state: AdamState, params: Any = None) -> tuple[PyTree, AdamState]:
        leaves, old_mu, old_nu = flatten(updates), flatten(state.mu), flatten(state.nu)
        aux = aux_leaves(leaves, layout)
        grads = {path: jnp.asarray(g, jnp.float32) for path, g in aux.items()}
        count = jnp.asarray(optax.safe_increment(state.count))
        mu, nu = old_mu.pick(aux, "Adam's state"), old_nu.pick(aux, "Adam's state")
        for path, g in grads.items():
            mu[path] = rounded(decay1 * mu[path]) + rounded((1 - decay1) * g)
            nu[path] = rounded(decay2 * nu[path]) + rounded((1 - decay2) * (g * g))
        m, v = mu, nu
        if bias_correction:
            m = optax.tree.bias_correction(mu, decay1, count.astype(jnp.float32))
            v = optax.tree.bias_correction(nu, decay2, count.astype(jnp.float32))
        steps = {
            path: (m[path] / (jnp.sqrt(v[path]) + epsilon)).astype(jnp.result_type(g))
            for path, g in aux.items()
        }
        return leaves.replace(steps), AdamState(count, old_mu.replace(mu), old_nu.replace(nu))

    return optax.GradientTransformation(init, update)
