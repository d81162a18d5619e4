"""The fast forms of `plain_newton_schulz`."""

import functools
import itertools

import jax
import jax.numpy as jnp
from jax import lax

from muon_optax.linalg.newton_schulz import NewtonSchulz, safety
from muon_optax.linalg.norms import inverse_power_of_two
from muon_optax.linalg.plan import Backend, Plan, make_plan
from muon_optax.linalg.products import product, symmetric_product

MeshAxes = tuple[str, ...]


def iterate(
    blocks: jax.Array, options: NewtonSchulz, backend: Backend, over: MeshAxes = ()
) -> jax.Array:
    """Orthogonalizes `[blocks, rows, columns]`, and keeps their dtype.

    `over` names the mesh axes that shard the columns; the Gram matrices are summed over them.
    """
    _, rows, columns = blocks.shape
    tall = rows > columns and not over
    plan = make_plan(*((columns, rows) if tall else (rows, columns)), options, backend)

    def one(x: jax.Array) -> jax.Array:
        if tall and plan.dtype != jnp.float32:  # XᵀX would take twice as long as XXᵀ.
            return _orthogonalize(x.T, options, plan, over, tall=False).T
        return _orthogonalize(x, options, plan, over, tall)

    if over or not backend.loops:
        return jax.vmap(one)(blocks).astype(blocks.dtype)

    # In place: on a CPU, the page faults of a second buffer cost as much as several products.
    # And in float32: to update one bfloat16 block, XLA would convert the whole stack.
    def update(i: jax.Array, stack: jax.Array) -> jax.Array:
        block = one(lax.dynamic_index_in_dim(stack, i, keepdims=False)).astype(stack.dtype)
        return lax.dynamic_update_index_in_dim(stack, block, i, 0)

    return lax.fori_loop(0, len(blocks), update, blocks.astype(jnp.float32)).astype(blocks.dtype)


def _orthogonalize(
    x: jax.Array, options: NewtonSchulz, plan: Plan, over: MeshAxes, tall: bool
) -> jax.Array:
    # A power of two brings the entries near 1 without rounding, so that the norm can neither
    # overflow nor underflow. The first step applies what is left of the division, as `factor`.
    x = x.astype(jnp.float32)
    largest = jnp.abs(x).max()
    unit = inverse_power_of_two(lax.pmax(largest, over) if over else largest)
    x = x * unit
    norm = safety(options) * jnp.sqrt(lax.psum(jnp.sum(x * x), over)) + options.eps * unit
    factor = 1 / jnp.where(norm == 0, 1, norm)

    def fence(x: jax.Array) -> jax.Array:
        """XLA's CPU backend fails on a bfloat16 product into which it has folded a transpose."""
        return lax.optimization_barrier(x) if plan.fenced else x

    def times_x(small: jax.Array, x: jax.Array) -> jax.Array:
        small = small.astype(x.dtype)
        return product(x, small, (1, 1)) if tall else product(small, x)

    def run(x: jax.Array, step: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        triples, factor = step
        x = fence(x)
        gram = factor**2 * lax.psum(symmetric_product(x, x, plan.tiles, 0 if tall else 1), over)
        if over and x.shape[1] < len(x) and len(triples) == 1:
            # On a narrow strip of columns, A(AX) costs less than A².
            (a, b, c), ax = triples[0], times_x(gram, x)
            y = factor * (
                a * x.astype(jnp.float32) + b * ax + c * times_x(gram, ax.astype(x.dtype))
            )
        elif x.dtype == jnp.float32 or len(triples) > 1:
            y = times_x(factor * _steps_on_gram(gram, triples, plan.tiles), x)
        else:  # aX stays out of the product, where rounding a + bA + cA² would blur it.
            (a, b, c), rounded = triples[0], gram.astype(x.dtype)
            polynomial = b * gram + c * symmetric_product(rounded, rounded, plan.tiles)
            y = factor * (a * x.astype(jnp.float32) + times_x(polynomial, x))
        return fence(y.astype(x.dtype)), None

    x = x.astype(plan.dtype)
    for _, group in itertools.groupby(plan.runs, len):  # Runs of one length share a loop body.
        triples = jnp.array(list(group), jnp.float32)
        factors = jnp.where(jnp.arange(len(triples)) == 0, factor, 1)
        x, _ = lax.scan(run, x, (triples, factors))
        factor = jnp.ones_like(factor)
    return x


def _steps_on_gram(gram: jax.Array, triples: jax.Array, tiles: int) -> jax.Array:
    """The matrix by which one or more steps multiply X, from A = XXᵀ alone.

    A step is X ← ZX with Z = a + bA + cA², and so A ← ZAZ. All the Z are polynomials in the
    first A, so they commute and their products are symmetric. These products must be float32:
    in bfloat16, A gains negative eigenvalues, which diverge.
    """
    times = functools.partial(symmetric_product, tiles=tiles) if tiles > 1 else product

    def polynomial(gram: jax.Array, triple: jax.Array) -> jax.Array:
        a, b, c = triple
        return a * jnp.eye(len(gram), dtype=jnp.float32) + b * gram + c * times(gram, gram)

    def step(carry: tuple[jax.Array, ...], triple: jax.Array) -> tuple[tuple[jax.Array, ...], None]:
        gram, z, total = carry
        gram = times(times(z, gram), z)
        z = polynomial(gram, triple)
        return (gram, z, times(z, total)), None

    z = polynomial(gram, triples[0])
    start: tuple[jax.Array, ...] = (gram, z, z)
    (_, _, total), _ = lax.scan(step, start, triples[1:])
    return total
