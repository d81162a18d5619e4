"""For a few large blocks: every device takes some columns of each, and they sum Gram matrices."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from muon_optax.distributed import stacks
from muon_optax.distributed.stacks import MeshAxes, Tiling


def on_columns(
    fn: Callable[[jax.Array, MeshAxes], jax.Array],
    shards: Sequence[jax.Array],
    tilings: Sequence[Tiling],
    spare: MeshAxes,
) -> list[jax.Array]:
    """Applies `fn(strips, mesh axes)` to strips that hold all rows and some columns of a block.

    The arguments are those of `on_owners`. Which columns a device gets does not matter, and
    neither do columns of zeros, which make the counts divide.
    """
    strips = []
    for x, tiling in zip(shards, tilings, strict=True):
        x = stacks.pad_to_multiple(x, 2, lax.axis_size(spare + tiling.row_axes))
        strips.append(stacks.exchange(stacks.own_part(x, 2, spare), tiling.row_axes, 2, 1))
    over = spare + tilings[0].bucket.sharded_axes
    done = stacks.unstack(fn(jnp.concatenate(strips), over), strips)
    return [
        stacks.all_parts(stacks.exchange(y, tiling.row_axes, 1, 2), 2, spare)[..., : tiling.columns]
        for y, tiling in zip(done, tilings, strict=True)
    ]
