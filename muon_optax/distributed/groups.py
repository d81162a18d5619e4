"""Several devices on one block: each holds some of its rows and columns."""

import dataclasses

import jax
import numpy as np
from jax import lax

from muon_optax._common.compat import varying_axes
from muon_optax.distributed.shards import MeshAxes
from muon_optax.distributed.stacks import pad_to_multiple
from muon_optax.linalg.iteration import ALONE, Peers


@dataclasses.dataclass(frozen=True)
class MeshPeers(Peers):
    """The devices along some mesh axes, or within each of some groups of them."""

    axes: MeshAxes
    groups: tuple[tuple[int, ...], ...] | None = None

    def sum(self, x: jax.Array) -> jax.Array:
        if self.groups is None or not varying_axes(x):
            return lax.psum(x, self.axes, axis_index_groups=self.groups)
        # Under `check_vma=True`, JAX has no `psum` within groups. This is the same in two halves.
        flat = pad_to_multiple(x.ravel(), 0, len(self.groups[0]))
        part = lax.psum_scatter(flat, self.axes, axis_index_groups=self.groups, tiled=True)
        return self.join(part, 0)[: x.size].reshape(x.shape)

    def join(self, x: jax.Array, axis: int) -> jax.Array:
        axis %= x.ndim
        return lax.all_gather(x, self.axes, axis_index_groups=self.groups, axis=axis, tiled=True)


def along(axes: MeshAxes) -> Peers:
    """All the devices along some mesh axes."""
    return MeshPeers(axes) if axes else ALONE


def in_grids(axes: MeshAxes, rows: int, columns: int) -> tuple[Peers, Peers]:
    """Lays the devices along `axes` out in grids, one a block, with neighbours in one row.

    Returns:
        The peers that hold a block's other rows, and those that hold its other columns.
    """
    grids = np.arange(lax.axis_size(axes)).reshape(-1, rows, columns)

    def peers(groups: np.ndarray) -> Peers:
        if groups.shape[1] == 1:
            return ALONE
        return MeshPeers(axes, tuple(map(tuple, groups.tolist())) if len(groups) > 1 else None)

    return peers(grids.swapaxes(1, 2).reshape(-1, rows)), peers(grids.reshape(-1, columns))
