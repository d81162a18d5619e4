"""Newton-Schulz as a plain function of an array."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from muon_optax._common.checks import check
from muon_optax.distributed.buckets import Method
from muon_optax.distributed.placement import place
from muon_optax.distributed.waves import orthogonalize_leaves
from muon_optax.layout.rules import Matrix
from muon_optax.linalg.newton_schulz import NewtonSchulz

DEFAULT_NEWTON_SCHULZ = NewtonSchulz()


def orthogonalize(x: ArrayLike, newton_schulz: NewtonSchulz = DEFAULT_NEWTON_SCHULZ) -> jax.Array:
    """Approximates `u @ vt`, where `u, _, vt = svd(x)`, for each matrix of `[..., m, n]`.

    The result has the dtype of `x`, and does not depend on its scale. A zero matrix gives zero,
    and a non-finite one stays non-finite.
    """
    check("newton_schulz", newton_schulz, NewtonSchulz)
    x = jnp.asarray(x)
    if x.ndim < 2:
        raise ValueError(f"orthogonalize takes [..., m, n], got shape {x.shape}.")
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise TypeError(f"orthogonalize takes real floating-point arrays, got {x.dtype}.")
    if x.size == 0:
        return x
    placement = place({"x": x}, {"x": Matrix()}, None, advise=False)
    [result] = orthogonalize_leaves([x.astype(jnp.float32)], placement, Method(newton_schulz))
    return result.astype(x.dtype)
