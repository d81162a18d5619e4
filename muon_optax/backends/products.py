"""Matrix products in plain XLA. They take batches, and accumulate in float32."""

import itertools

import jax
import jax.numpy as jnp
from jax import lax

from muon_optax.backends.backend import Backend, Terms


def product(
    backend: Backend,
    a: jax.Array,
    b: jax.Array,
    axes: tuple[int, int] = (-1, -2),
    exact: bool = False,
) -> jax.Array:
    """Contracts one of the last two axes of each; by default `a @ b`.

    The result is float32. Unless `exact`, the backend may have rounded it to the inputs' type.
    """
    batch = tuple(range(a.ndim - 2))
    numbers = (((axes[0] % a.ndim,), (axes[1] % b.ndim,)), (batch, batch))
    if a.dtype == jnp.float32:
        return lax.dot_general(a, b, numbers, lax.Precision.HIGHEST, jnp.float32)
    result = a.dtype if backend.half_results and not exact else jnp.float32
    if backend.emulated:
        whole = product(backend, widened(backend, a), widened(backend, b), axes)
        return widened(backend, whole.astype(result))
    return lax.dot_general(a, b, numbers, lax.Precision.DEFAULT, result).astype(jnp.float32)


def widened(backend: Backend, x: jax.Array) -> jax.Array:
    """`x` in float32. An emulation keeps XLA from cancelling this against the rounding before."""
    half = backend.emulated and x.dtype != jnp.float32
    return (lax.optimization_barrier(x) if half else x).astype(jnp.float32)


def tile_count(backend: Backend, rows: int, columns: int) -> int:
    """Into how many rows of tiles the symmetric products of a block are cut."""
    if backend.tile is None or columns < backend.depth:
        return 1
    return max(1, min(backend.most_tiles, rows // backend.tile))


def symmetric_product(
    backend: Backend,
    a: jax.Array,
    b: jax.Array,
    *,
    tiles: int,
    dtype: jnp.dtype,
    scale: jax.Array | None = None,
    terms: Terms = (),
    axes: tuple[int, int] = (-1, -1),
) -> jax.Array:
    """`scale * product(a, b, axes) + terms` in `dtype`, for a result known to be symmetric.

    Each row of tiles is one product, which stops at the diagonal; the rest is mirrored. The sum
    is taken row by row too, while the product is at hand.
    """
    one = jnp.ones((), jnp.float32)
    if backend.kernel is not None and axes[0] == -1:
        done = backend.kernel(a, b, one if scale is None else scale, terms, dtype)
        if done is not None:
            return done
    if tiles > 1 and axes == (-1, -2):  # b is symmetric, and its rows are cheaper to slice.
        axes = (-1, -1)
    free = -3 - axes[0]
    rows = a.shape[free]
    align = 128 if rows >= 128 * tiles and not backend.loops else 1  # To a matrix unit's width.
    edges = [*(rows * i // tiles // align * align for i in range(tiles)), rows]
    strips = []
    for start, stop in itertools.pairwise(edges):
        left = lax.slice_in_dim(a, start, stop, axis=free)
        right = lax.slice_in_dim(b, 0, stop, axis=-3 - axes[1])
        strip = product(backend, left, right, axes, exact=dtype == jnp.float32)
        strip = strip if scale is None else scale * strip
        for factor, matrix in terms:
            strip += factor * widened(backend, matrix[..., start:stop, :stop])
        strips.append(strip.astype(dtype))
    full_rows = [
        jnp.concatenate([strips[i], *(s[..., start:stop].mT for s in strips[i + 1 :])], -1)
        for i, (start, stop) in enumerate(itertools.pairwise(edges))
    ]
    return jnp.concatenate(full_rows, -2)
