"""Owner-compute: each block goes to one device, is orthogonalized there, and comes back."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from muon_optax.distributed import stacks
from muon_optax.distributed.stacks import MeshAxes, Tiling


def on_owners(
    fn: Callable[[jax.Array], jax.Array],
    shards: Sequence[jax.Array],
    tilings: Sequence[Tiling],
    spare: MeshAxes,
) -> list[jax.Array]:
    """Applies `fn` to whole blocks, with one all-to-all each way for the whole bucket.

    Args:
        fn: Maps `[blocks, rows, columns]` to the same.
        shards: This device's parts of some stacks of one bucket.
        tilings: How each stack is sharded. They may differ, as an MLP's two matrices do.
        spare: The axes with copies that share the work, at the price of an all-gather.
    """
    sharded = tilings[0].bucket.sharded_axes
    devices, senders = lax.axis_size(spare + sharded), lax.axis_size(sharded)
    parcel = shards[0].shape[1:]  # All the bucket's shards have as many entries.
    outgoing = jnp.concatenate([x.reshape(-1, *parcel) for x in shards])
    outgoing = stacks.own_part(stacks.pad_to_multiple(outgoing, 0, devices), 0, spare)
    parcels = stacks.exchange(outgoing.reshape(senders, -1, *parcel), sharded, 0, 0)

    # Every device runs the same program, so it assembles its blocks in each way that occurs,
    # and looks up which way is right.
    kinds = list(dict.fromkeys(tilings))
    table = jnp.asarray(np.repeat([kinds.index(t) for t in tilings], [len(x) for x in shards]))
    own = stacks.own_part(stacks.pad_to_multiple(table, 0, devices), 0, spare + sharded)

    def choose(versions: list[jax.Array], axis: int) -> jax.Array:
        if len(versions) == 1:
            return versions[0]
        return lax.select_n(lax.broadcast_in_dim(own, versions[0].shape, (axis,)), *versions)

    blocks = fn(choose([_assemble(parcels, kind, sharded) for kind in kinds], 0))
    parcels = choose([_take_apart(blocks, k, sharded).reshape(parcels.shape) for k in kinds], 1)

    incoming = stacks.exchange(parcels, sharded, 0, 0).reshape(-1, *parcel)
    results = stacks.unstack(stacks.all_parts(incoming, 0, spare), shards)
    return [y.reshape(x.shape) for x, y in zip(shards, results, strict=True)]


def _order(tiling: Tiling, sharded: MeshAxes) -> list[int]:
    """The transposition from `[*senders, blocks, rows, columns]` to a whole block's order."""
    n = len(sharded)
    rows, columns = map(sharded.index, tiling.row_axes), map(sharded.index, tiling.column_axes)
    return [n, *rows, n + 1, *columns, n + 2]


def _assemble(parcels: jax.Array, tiling: Tiling, sharded: MeshAxes) -> jax.Array:
    grid = parcels.reshape(*map(lax.axis_size, sharded), -1, tiling.rows, tiling.columns)
    return grid.transpose(_order(tiling, sharded)).reshape(-1, *tiling.shape)


def _take_apart(blocks: jax.Array, tiling: Tiling, sharded: MeshAxes) -> jax.Array:
    order = _order(tiling, sharded)
    grid = (*map(lax.axis_size, sharded), len(blocks), tiling.rows, tiling.columns)
    return blocks.reshape([grid[axis] for axis in order]).transpose(np.argsort(order))
