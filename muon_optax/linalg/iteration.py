"""The fast form of `plain_newton_schulz`: runs of steps on the Gram matrix, as a plan lays out."""

import dataclasses
import functools
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from muon_optax.backends.backend import Terms
from muon_optax.backends.products import product, symmetric_product, widened
from muon_optax.linalg.norms import inverse_power_of_two
from muon_optax.linalg.plan import FLOAT32, IterationPlan, run_shape


@dataclasses.dataclass(frozen=True)
class Peers:
    """The devices that hold the other rows, or the other columns, of a block. Here: none."""

    def sum(self, x: jax.Array) -> jax.Array:
        """The sum of every peer's `x`."""
        return x

    def join(self, x: jax.Array, axis: int) -> jax.Array:
        """Every peer's `x`, concatenated."""
        return x


ALONE = Peers()
_CENTRED_GAIN = 8.0  # Polar Express's last two steps gain 7.2, and the two before them 16.


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2, 3))
def iterate(
    x: jax.Array, plan: IterationPlan, rows: Peers = ALONE, columns: Peers = ALONE
) -> jax.Array:
    """Orthogonalizes `[..., rows, columns]`, or this device's part of it, and keeps its dtype.

    A block that is shared must be wide, and one whose rows are shared needs a `narrow` plan.
    """
    return _iterate(x, plan, rows, columns)


@iterate.defjvp
def _derivative(
    plan: IterationPlan, rows: Peers, columns: Peers, primals: tuple, tangents: tuple
) -> tuple[jax.Array, jax.Array]:
    """Taken in float32 and step by step: float16 would lose it, and a kernel has none."""
    backend = dataclasses.replace(plan.backend, kernel=None)
    exact = dataclasses.replace(plan.stepwise(), backend=backend, dtype=FLOAT32, tiles=1)
    _, tangent = jax.jvp(lambda x: _iterate(x, exact, rows, columns), primals, tangents)
    return iterate(primals[0], plan, rows, columns), tangent


def _iterate(x: jax.Array, plan: IterationPlan, rows: Peers, columns: Peers) -> jax.Array:
    backend, given = plan.backend, x.dtype
    tall = x.shape[-2] > x.shape[-1] and not plan.narrow and columns == ALONE
    if tall and plan.dtype != FLOAT32:  # On a CPU, XᵀX would take twice as long as XXᵀ.
        return _iterate(x.mT, plan, rows, columns).mT

    def fence(x: jax.Array) -> jax.Array:
        return lax.optimization_barrier(x) if backend.fenced and x.dtype != FLOAT32 else x

    def gram_of(x: jax.Array, factor: jax.Array, dtype: jnp.dtype) -> jax.Array:
        """A = XXᵀ, or this device's rows of it."""
        part = symmetric_product(
            backend,
            x,
            x,
            tiles=plan.tiles,
            dtype=dtype if columns == ALONE else FLOAT32,
            scale=factor**2,
            axes=(-2, -2) if tall else (-1, -1),
        )
        return columns.sum(part).astype(dtype)

    def run(shape: tuple[bool, ...], x: jax.Array, inputs: tuple) -> tuple[jax.Array, None]:
        triples, factor = inputs
        x = fence(x)
        gram = gram_of(x, factor, FLOAT32 if len(shape) > 1 else plan.dtype)
        total = _steps_on_gram(gram, triples, shape, plan)
        if total.shift is None and x.dtype == FLOAT32:  # The small matrix is cheaper to scale.
            small = factor * total.matrix
            y = product(backend, x, small, (-1, -1)) if tall else product(backend, small, x)
        else:
            y = factor * product(backend, total.matrix.astype(x.dtype), x)
            if total.shift is not None:
                y += factor * total.shift * widened(backend, x)
        return fence(y.astype(x.dtype)), None

    def narrow_step(shape: tuple[bool, ...], x: jax.Array, inputs: tuple) -> tuple[jax.Array, None]:
        ((a, b, c),), factor = inputs
        x = fence(x)
        all_rows = rows.join(x, -2)
        if rows == ALONE:
            gram = gram_of(x, factor, x.dtype)
        else:
            part = factor**2 * product(backend, x, all_rows, (-1, -1), exact=True)
            gram = columns.sum(part).astype(x.dtype)
        ax = product(backend, gram, all_rows)
        y = a * widened(backend, x) + b * ax
        if shape[0]:
            y += c * product(backend, gram, rows.join(ax.astype(x.dtype), -2))
        return fence((factor * y).astype(x.dtype)), None

    x, factor = _normalized(widened(backend, x), plan, rows, columns)
    x = x.astype(plan.dtype)
    # Like runs share one loop body, so that each product is compiled once.
    for shape, group in itertools.groupby(plan.runs, run_shape):
        triples = jnp.array(list(group), jnp.float32)
        factors = jnp.stack([factor, *[jnp.ones_like(factor)] * (len(triples) - 1)])
        body = functools.partial(narrow_step if plan.narrow else run, shape)
        x, _ = lax.scan(body, x, (triples, factors))
        factor = jnp.ones_like(factor)
    return x.astype(given)


def _normalized(
    x: jax.Array, plan: IterationPlan, rows: Peers, columns: Peers
) -> tuple[jax.Array, jax.Array]:
    """`x` over its norm, as `x` times a power of two and the factor that is left to apply.

    A power of two rounds nothing, so the result does not depend on the block's scale. It brings
    the entries near 1, where their squares can neither overflow nor underflow.
    """
    block = (-2, -1)
    largest = jnp.abs(lax.stop_gradient(x)).max(block, keepdims=True)
    unit = inverse_power_of_two(rows.join(columns.join(largest, -1), -2).max(block, keepdims=True))
    x = x * unit
    squares = rows.sum(columns.sum(jnp.sum(x * x, block, keepdims=True)))
    zero = squares == 0
    norm = jnp.where(zero, 1, plan.safety * jnp.sqrt(jnp.where(zero, 1, squares)) + plan.eps * unit)
    if plan.dtype == jnp.float16:  # With a norm near 32, XXᵀ fits, and few entries are subnormal.
        unit = 32 * inverse_power_of_two(lax.stop_gradient(norm))
        x, norm = x * unit, norm * unit
    return x, jnp.where(zero, 0, 1 / norm)


class _Polynomial(NamedTuple):
    """`shift * I + matrix`. Half precision keeps the two apart: rounding the large diagonal
    would blur the small differences that the step consists of. float32 has no `shift`."""

    shift: jax.Array | None
    matrix: jax.Array

    def shifted(self, other: jax.Array) -> Terms:
        """What `shift` adds to `matrix @ other`."""
        return () if self.shift is None else ((self.shift, other),)


def _steps_on_gram(
    gram: jax.Array, triples: jax.Array, shape: tuple[bool, ...], plan: IterationPlan
) -> _Polynomial:
    """The matrix by which one or more steps multiply X, from A = XXᵀ alone.

    A step is X ← ZX with Z = a + bA + cA², and so A ← ZAZ. All the Z are polynomials in the
    first A, so they commute and their products are symmetric.

    Within a run A stays float32, and only the inputs of products are rounded. The a²A in ZAZ
    would multiply its rounding errors by 16: where a few rows hold most of a gradient, that
    overshoots the next polynomial's range, and spectral norms of 30 come out.
    """
    backend, dtype = plan.backend, plan.run_dtype if len(shape) > 1 else plan.dtype

    def times(
        a: jax.Array, b: jax.Array, into: jnp.dtype = dtype, whole: bool = False, **extras: Any
    ) -> jax.Array:
        a, b, tiles = a.astype(dtype), b.astype(dtype), 1 if whole else plan.tiles
        by = dataclasses.replace(backend, kernel=None) if whole else backend
        return symmetric_product(by, a, b, tiles=tiles, dtype=into, axes=(-1, -2), **extras)

    def polynomial(gram: jax.Array, triple: Any, square: bool) -> _Polynomial:
        (a, b, c), gram = triple, gram.astype(dtype)
        if square:
            matrix = times(gram, gram, scale=c, terms=((b, gram),))
        else:
            matrix = (b * widened(backend, gram)).astype(dtype)
        if dtype != FLOAT32:
            return _Polynomial(a + jnp.zeros_like(matrix[..., :1, :1], FLOAT32), matrix)
        return _Polynomial(None, matrix + a * _identity(gram))

    def step(square: bool, carry: tuple, triple: jax.Array) -> tuple[tuple, None]:
        gram, z, total = carry
        half_way = times(z.matrix, gram, FLOAT32, terms=z.shifted(gram))
        gram = times(half_way, z.matrix, FLOAT32, terms=z.shifted(half_way))
        z = polynomial(gram, triple, square)
        terms = z.shifted(total.matrix) + total.shifted(z.matrix)
        shift = None if z.shift is None else z.shift * total.shift
        matrix = times(z.matrix, total.matrix, whole=not plan.mirrors(shape), terms=terms)
        return (gram, z, _Polynomial(shift, matrix)), None

    centre = len(shape) > 1 and dtype == jnp.bfloat16
    argument, first = _centred(gram, triples) if centre else (gram, triples[0])
    z = polynomial(argument, first, shape[0])
    carry, start = (gram, z, z), 1
    for square, like in itertools.groupby(shape[1:]):
        stop = start + len(list(like))
        carry, _ = lax.scan(functools.partial(step, square), carry, triples[start:stop])
        start = stop
    return carry[2]


def _centred(gram: jax.Array, triples: jax.Array) -> tuple[jax.Array, tuple]:
    """A less its mean eigenvalue, and a run's first polynomial in terms of that.

    Late in the iteration A has a large diagonal. Rounded to bfloat16, it makes the Z commute so
    poorly that mirroring half of their product gives spectral norms of 1.17. But centring also
    lets errors into the directions where A is zero, so a run that gains much goes without.
    """
    (a, b, c), gain = triples[0], jnp.abs(triples[:, 0].prod())
    mean = jnp.diagonal(gram, 0, -2, -1).mean(-1)[..., None, None]
    mean = jnp.where(gain <= _CENTRED_GAIN, mean, 0)
    return gram - mean * _identity(gram), (a + (b + c * mean) * mean, b + 2 * c * mean, c)


def _identity(like: jax.Array) -> jax.Array:
    return lax.broadcast_to_rank(jnp.eye(like.shape[-1], dtype=like.dtype), like.ndim)
