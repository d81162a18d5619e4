"""Orthogonalizes many stacks at once: same-shaped blocks together, each bucket traced once."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from muon_optax.distributed.columns import on_columns
from muon_optax.distributed.owners import on_owners
from muon_optax.distributed.stacks import Bucket, MeshAxes, Tiling, stack, unstack
from muon_optax.linalg.iteration import iterate
from muon_optax.linalg.newton_schulz import NewtonSchulz
from muon_optax.linalg.plan import Backend, for_each_backend, product_dtype

# The FLOPs that an accelerator does while it sends one byte: a TPU v5e has about 200 TFLOP/s
# and 200 GB/s of links.
_FLOPS_PER_BYTE = 1000


@dataclasses.dataclass(frozen=True)
class Method:
    """How blocks are orthogonalized.

    Attributes:
        options: The iteration.
        custom: The user's function of one wide matrix, to use instead.
        opaque: Whether the compiler shards the blocks in ways that we cannot see. Loops and
            tiles would make it gather them.
    """

    options: NewtonSchulz
    custom: Callable[[jax.Array], jax.Array] | None = None
    opaque: bool = False


def orthogonalize_stacks(
    shards: Sequence[jax.Array], tilings: Sequence[Tiling], method: Method
) -> list[jax.Array]:
    """Orthogonalizes every block of some `[blocks, rows, columns]` stacks, in float32."""
    members = collections.defaultdict(list)
    for index, tiling in enumerate(tilings):
        members[tiling.bucket].append(index)
    results: dict[int, jax.Array] = {}
    for indices in members.values():
        done = _bucket([shards[i] for i in indices], tuple(tilings[i] for i in indices), method)
        results.update(zip(indices, done, strict=True))
    return [results[index] for index in range(len(shards))]


@functools.partial(jax.jit, static_argnums=(1, 2))
def _bucket(
    shards: list[jax.Array], tilings: tuple[Tiling, ...], method: Method
) -> list[jax.Array]:
    bucket = tilings[0].bucket
    by_columns, spare = _cheapest(bucket, sum(map(len, shards)), method)
    # Tall blocks are turned. So are squares, if that saves moving their shards onto the columns.
    square = by_columns and bucket.rows == bucket.columns
    turns = [t.rows < t.columns if square else t.shape[0] > t.shape[1] for t in tilings]
    wide = [t.turned if turn else t for t, turn in zip(tilings, turns, strict=True)]

    def turn(arrays: Sequence[jax.Array], dtype: jnp.dtype) -> list[jax.Array]:
        return [(x.mT if t else x).astype(dtype) for x, t in zip(arrays, turns, strict=True)]

    def run(backend: Backend, shards: list[jax.Array]) -> list[jax.Array]:
        if method.opaque:
            backend = dataclasses.replace(backend, tile=None, loops=False)

        def fn(blocks: jax.Array, over: MeshAxes = ()) -> jax.Array:
            return iterate(blocks, method.options, backend, over)

        if backend.loops and bucket.devices == 1:
            return _unturned(fn, shards)
        # Blocks travel in the precision of their products; but a CPU's collectives are float32.
        dtype = product_dtype(bucket.rows, method.options, backend)
        turned = turn(shards, jnp.dtype("float32") if backend.loops else dtype)
        done = (on_columns if by_columns else on_owners)(fn, turned, wide, spare)
        return turn(done, jnp.dtype("float32"))

    if method.custom is None:
        return for_each_backend(run, shards)
    float32 = jnp.dtype("float32")
    custom = jax.vmap(functools.partial(_call_custom, method.custom))
    return turn(on_owners(custom, turn(shards, float32), wide, spare), float32)


def _unturned(fn: Callable[[jax.Array], jax.Array], shards: list[jax.Array]) -> list[jax.Array]:
    """For one CPU, where turning a block is slow unless it is in the cache."""
    results: dict[int, jax.Array] = {}
    for shape in dict.fromkeys(x.shape[1:] for x in shards):
        members = {i: x for i, x in enumerate(shards) if x.shape[1:] == shape}
        like = list(members.values())
        results.update(zip(members, unstack(fn(stack(like)), like), strict=True))
    return [results[index] for index in range(len(shards))]


def _call_custom(fn: Callable[[jax.Array], jax.Array], block: jax.Array) -> jax.Array:
    result = fn(block)
    if jnp.shape(result) != block.shape:
        raise ValueError(
            f"orthogonalize_fn must keep a matrix's shape, but turned {block.shape} into "
            f"{jnp.shape(result)}."
        )
    return result.astype(block.dtype)


def _cheapest(bucket: Bucket, count: int, method: Method) -> tuple[bool, MeshAxes]:
    """Whether to share each block by columns, and which spare axes to use, by a device's time."""
    m, n, steps = bucket.rows, bucket.columns, method.options.steps
    senders = lax.axis_size(bucket.sharded_axes)
    costs = {}
    for used in range(len(bucket.spare_axes) + 1):
        spare = bucket.spare_axes[:used]
        copies = lax.axis_size(spare)
        devices = copies * senders
        # bfloat16 bytes for each entry that a device works on: there, back, and to the copies.
        traffic = 2 * (2 * (senders > 1) + copies - 1)
        entries = math.ceil(count / devices) * m * n
        flops = steps * entries * (4 * m + 2 * m * m / n)
        costs[False, spare] = flops + _FLOPS_PER_BYTE * traffic * entries
        if method.custom is None and devices > 1:
            entries = count * m * math.ceil(n / devices)
            flops = steps * (4 * m * entries + 2 * m * min(entries, count * m * m))
            all_reduces = steps * count * 2 * 4 * m * m
            costs[True, spare] = flops + _FLOPS_PER_BYTE * (traffic * entries + all_reduces)
    return min(costs, key=costs.__getitem__)
