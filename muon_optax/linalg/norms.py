"""Float32 norms that neither overflow nor underflow."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

# Squares of float32 numbers span twice float32's range. So sums of squares are kept at three
# scales, of which one is always in range (as in BLAS's nrm2). Unlike dividing by
# the largest entry, this takes one pass over memory, and one all-reduce.
_UP, _DOWN = 2.0**80, 2.0**-88
_SMALL = 2.0**-64  # Below this a plain sum may have lost terms that matter.


def square_sums(arrays: Sequence[jax.Array]) -> jax.Array:
    """The sum of |x|² over some arrays, at the three scales. Such triples can be added."""
    return lax.platform_dependent(list(arrays), cpu=_plain_first, default=_at_once)


def _at_once(arrays: Sequence[jax.Array]) -> jax.Array:
    return jnp.stack([_three_sums(x) for x in arrays]).sum(0)


def _plain_first(arrays: Sequence[jax.Array]) -> jax.Array:
    """A CPU takes a pass for each scale, so it takes a second only if the plain sum fails."""
    plain = jnp.stack([_sum(x) for x in arrays]).sum()
    unused = lax.stop_gradient(plain)  # `root` takes the plain sum, and _UP² overflows.
    derived = jnp.stack([unused * _UP * _UP, plain, unused * _DOWN * _DOWN])
    small = plain < _SMALL

    def again() -> jax.Array:
        scale = jnp.where(small, jnp.float32(_UP), jnp.float32(_DOWN))
        total = jnp.stack([_sum(x, scale) for x in arrays]).sum()
        return derived.at[jnp.where(small, 0, 2)].set(total)

    return lax.cond(small | jnp.isinf(plain), again, lambda: derived)


@jax.jit
def _three_sums(x: jax.Array) -> jax.Array:
    return jnp.stack([_sum(x, _UP), _sum(x), _sum(x, _DOWN)])


@jax.jit
def _sum(x: jax.Array, scale: jax.Array | None = None) -> jax.Array:
    x = (jnp.abs(x) if jnp.iscomplexobj(x) else x).astype(jnp.float32)
    return jnp.sum(jnp.square(x if scale is None else x * scale))


def root(sums: jax.Array) -> jax.Array:
    """The norm that `square_sums` stand for."""
    up, plain, down = sqrt(sums)
    return jnp.where(sums[1] < _SMALL, up / _UP, jnp.where(jnp.isinf(plain), down / _DOWN, plain))


@jax.custom_jvp
def sqrt(x: jax.Array) -> jax.Array:
    """The square root, with a derivative of zero at zero, where the true one would spread NaN."""
    return jnp.sqrt(x)


sqrt.defjvps(lambda tangent, y, _: tangent * jnp.where(y == 0, 0, 0.5 / jnp.where(y == 0, 1, y)))


def all_finite(sums: jax.Array) -> jax.Array:
    """Whether everything that went into `square_sums` was finite."""
    return jnp.isfinite(sums[2])


def inverse_power_of_two(x: jax.Array) -> jax.Array:
    """The power of two that brings a float32 `x` ≥ 0 into [1, 2), as far as its range allows."""
    exponent = jnp.clip(lax.bitcast_convert_type(x, jnp.int32) >> 23, 1, 253)
    return lax.bitcast_convert_type((254 - exponent) << 23, jnp.float32)
