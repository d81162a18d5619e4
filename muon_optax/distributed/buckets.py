"""Orthogonalizes stacks of blocks: like blocks together, on the devices that do it soonest."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from muon_optax.backends.backend import Backend
from muon_optax.distributed import groups, sharing
from muon_optax.distributed.owners import Dealer
from muon_optax.distributed.stacks import Tiling, in_waves, stack, unstack, wave_size
from muon_optax.linalg.iteration import ALONE, Peers, iterate
from muon_optax.linalg.newton_schulz import NewtonSchulz
from muon_optax.linalg.plan import FLOAT32, IterationPlan, make_plan, product_dtype

Key = TypeVar("Key")


@dataclasses.dataclass(frozen=True)
class Method:
    """How blocks are orthogonalized.

    Attributes:
        options: The iteration.
        custom: The user's function of one wide matrix, to use instead.
        opaque: Whether the compiler shards the blocks in ways that we cannot see. Loops, tiles
            and kernels would make it gather them.
    """

    options: NewtonSchulz
    custom: Callable[[jax.Array], jax.Array] | None = None
    opaque: bool = False


def storage_dtype(rows: int, method: Method, backend: Backend) -> jnp.dtype:
    """What blocks wait and travel in.

    That is bfloat16 even for float16 products, since they are not yet normalized. A CPU keeps
    float32: its collectives do anyway, and XLA would convert a whole stack to update one block.
    """
    if method.custom or backend.loops or product_dtype(rows, method.options, backend) == FLOAT32:
        return FLOAT32
    return jnp.dtype(jnp.bfloat16)


def indices_by(keys: Sequence[Key]) -> dict[Key, list[int]]:
    """Where each distinct key occurs."""
    found = collections.defaultdict(list)
    for index, key in enumerate(keys):
        found[key].append(index)
    return found


def orthogonalize_stacks(
    shards: Sequence[jax.Array], tilings: Sequence[Tiling], method: Method, backend: Backend
) -> list[jax.Array]:
    """Orthogonalizes every block of some `[blocks, rows, columns]` stacks, and keeps the dtypes."""
    results: dict[int, jax.Array] = {}
    for indices in indices_by([tiling.bucket for tiling in tilings]).values():
        own = tuple(tilings[i] for i in indices)
        done = _bucket([shards[i] for i in indices], own, method, backend)
        results.update(zip(indices, done, strict=True))
    return [results[i].astype(x.dtype) for i, x in enumerate(shards)]


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _bucket(
    shards: list[jax.Array], tilings: tuple[Tiling, ...], method: Method, backend: Backend
) -> list[jax.Array]:
    bucket = tilings[0].bucket
    plan = make_plan(bucket.rows, bucket.columns, method.options, backend)
    wide = [t.turned if t.turns else t for t in tilings]
    deal = sharing.cheapest(wide, [len(x) for x in shards], plan, method.custom is not None)
    shards = [x.astype(storage_dtype(bucket.rows, method, backend)) for x in shards]
    if deal is None and backend.loops and not (bucket.sharded_axes or method.custom):
        # On a CPU, turning a block is slow unless it is in the cache.
        return _in_place(shards, tilings, plan, method)

    def turned(arrays: Sequence[jax.Array]) -> list[jax.Array]:
        return [x.mT if t.turns else x for x, t in zip(arrays, tilings, strict=True)]

    if deal is None:
        return turned(_in_place(turned(shards), wide, plan, method))
    return turned(_dealt(turned(shards), Dealer.of(deal, wide), plan, method))


def _in_place(
    shards: list[jax.Array], tilings: Sequence[Tiling], plan: IterationPlan, method: Method
) -> list[jax.Array]:
    results: dict[int, jax.Array] = {}
    for tiling, indices in indices_by(tilings).items():
        like = [shards[i] for i in indices]
        blocks = stack(like) if plan.backend.loops else jnp.concatenate(like)
        peers = groups.along(tiling.row_axes), groups.along(tiling.column_axes)
        done = _orthogonalize(blocks, tiling.shape[0], *peers, plan, method)
        results.update(zip(indices, unstack(done, like), strict=True))
    return [results[index] for index in range(len(shards))]


def _dealt(
    shards: list[jax.Array], dealer: Dealer, plan: IterationPlan, method: Method
) -> list[jax.Array]:
    """One loop over waves, each of which goes to its owners, is worked on, and comes back."""
    packed, kinds = dealer.pack(shards)
    deal, (rows, columns) = dealer.deal, dealer.parcels[0].shape
    peers = groups.in_grids(dealer.axes, deal.rows, deal.columns)
    most = _most_at_once(rows * deal.rows, rows, columns, method)
    size = dealer.owners * wave_size(math.ceil(len(packed) / dealer.owners), most)
    table = jnp.asarray(np.pad(kinds, (0, -len(kinds) % size)).reshape(-1, size), jnp.int32)

    def wave(index: jax.Array | int, packed: jax.Array) -> jax.Array:
        blocks = dealer.send(packed, table[index])
        done = _orthogonalize(blocks, rows * deal.rows, *peers, plan, method)
        return dealer.fetch(done, table[index])

    return dealer.unpack(in_waves(wave, packed, size), shards)


def _orthogonalize(
    blocks: jax.Array,
    all_rows: int,
    row_peers: Peers,
    column_peers: Peers,
    plan: IterationPlan,
    method: Method,
) -> jax.Array:
    """Works through this device's parts of some blocks, as many at a time as suits it."""
    count, rows, columns = blocks.shape
    fn: Callable[[jax.Array], jax.Array]
    if method.custom is not None:
        fn = jax.vmap(functools.partial(_call_custom, method.custom))
    elif plan.backend.loops and row_peers == column_peers == ALONE:
        return in_waves(
            lambda _, x: lax.expand_dims(iterate(x[0], plan, ALONE, ALONE), [0]), blocks, 1
        )
    else:
        form, _ = sharing.shared(plan, all_rows, rows, columns, column_peers != ALONE)
        fn = functools.partial(iterate, plan=form, rows=row_peers, columns=column_peers)
    most = count if method.opaque else _most_at_once(all_rows, rows, columns, method)
    return in_waves(lambda _, x: fn(x), blocks, wave_size(count, most))


def _most_at_once(all_rows: int, rows: int, columns: int, method: Method) -> int:
    """How many blocks fit the cap. A shared block's Gram matrix may be larger than its part."""
    return method.options.bucket_bytes // (4 * all_rows * max(rows, columns))


def _call_custom(fn: Callable[[jax.Array], jax.Array], block: jax.Array) -> jax.Array:
    result = fn(block)
    if jnp.shape(result) != block.shape:
        raise ValueError(
            f"orthogonalize_fn must keep a matrix's shape, but turned {block.shape} into "
            f"{jnp.shape(result)}."
        )
    return result.astype(block.dtype)
