"""Deals blocks to their owners with one all-to-all, and brings them back with another.

Every device cuts its shard of a block into one *parcel* for each device of the block's owner. The
parcels that arrive are assembled into a matrix whose rows and columns are a shuffled selection of
the block's. The order does not matter: orthogonalization commutes with permutations.
"""

import dataclasses
from collections.abc import Sequence
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from muon_optax.distributed import stacks
from muon_optax.distributed.shards import MeshAxes
from muon_optax.distributed.sharing import Deal
from muon_optax.distributed.stacks import Tiling


@dataclasses.dataclass(frozen=True)
class Dealer:
    """Moves the blocks of one bucket.

    Attributes:
        deal: Where they go.
        parcels: The tiling of each stack's parcels. They may differ, as an MLP's two matrices do,
            but all have as many entries.
    """

    deal: Deal
    parcels: tuple[Tiling, ...]

    @classmethod
    def of(cls, deal: Deal, tilings: Sequence[Tiling]) -> Self:
        """The dealer for stacks that are sharded so."""
        rows, columns = deal.part(tilings)

        def parcel(t: Tiling) -> Tiling:
            down, across = lax.axis_size(t.row_axes), lax.axis_size(t.column_axes)
            return dataclasses.replace(t, rows=rows // down, columns=columns // across)

        return cls(deal, tuple(map(parcel, tilings)))

    @property
    def axes(self) -> MeshAxes:
        """The mesh axes of the devices that get blocks."""
        return self.deal.spare + self._senders

    @property
    def owners(self) -> int:
        """How many blocks can be worked on at once."""
        return lax.axis_size(self.axes) // (self.deal.rows * self.deal.columns)

    @property
    def _senders(self) -> MeshAxes:
        return self.parcels[0].bucket.sharded_axes

    @property
    def _kinds(self) -> list[Tiling]:
        return list(dict.fromkeys(self.parcels))

    def pack(self, shards: Sequence[jax.Array]) -> tuple[jax.Array, np.ndarray]:
        """All stacks as `[blocks, devices of an owner, *parcel]`, and the kind of each block."""
        grid, first, packed = (self.deal.rows, self.deal.columns), self.parcels[0], []
        for x, parcel in zip(shards, self.parcels, strict=True):
            x = stacks.pad_to_multiple(x, 2, grid[1] * parcel.columns)
            x = x.reshape(len(x), grid[0], parcel.rows, grid[1], parcel.columns).swapaxes(2, 3)
            packed.append(x.reshape(len(x), -1, first.rows, first.columns))
        kinds = [self._kinds.index(parcel) for parcel in self.parcels]
        return jnp.concatenate(packed), np.repeat(kinds, [len(x) for x in shards])

    def unpack(self, packed: jax.Array, like: Sequence[jax.Array]) -> list[jax.Array]:
        """The inverse of `pack`."""
        grid, results = (self.deal.rows, self.deal.columns), []
        for y, x, parcel in zip(stacks.unstack(packed, like), like, self.parcels, strict=True):
            y = y.reshape(len(y), *grid, parcel.rows, parcel.columns).swapaxes(2, 3)
            results.append(y.reshape(*x.shape[:2], -1)[..., : x.shape[2]])
        return results

    def send(self, packed: jax.Array, kinds: jax.Array) -> jax.Array:
        """This device's `[blocks, rows, columns]`, from as many packed blocks for each owner."""
        parcel = packed.shape[2:]
        outgoing = packed.reshape(self.owners, -1, *packed.shape[1:]).swapaxes(1, 2)
        outgoing = outgoing.reshape(lax.axis_size(self.axes), -1, *parcel)
        arrived = stacks.exchange(stacks.own_part(outgoing, 0, self.deal.spare), self._senders)
        return self._choose([self._assemble(arrived, kind) for kind in self._kinds], kinds, 0)

    def fetch(self, blocks: jax.Array, kinds: jax.Array) -> jax.Array:
        """The inverse of `send`."""
        parcel = self.parcels[0].rows, self.parcels[0].columns
        versions = [
            self._take_apart(blocks, k).reshape(-1, len(blocks), *parcel) for k in self._kinds
        ]
        returned = stacks.exchange(self._choose(versions, kinds, 1), self._senders)
        returned = stacks.all_parts(returned, 0, self.deal.spare)
        returned = returned.reshape(self.owners, -1, len(blocks), *parcel).swapaxes(1, 2)
        return returned.reshape(self.owners * len(blocks), -1, *parcel)

    def _choose(self, versions: list[jax.Array], kinds: jax.Array, axis: int) -> jax.Array:
        """Every device runs one program, so it makes each version that occurs, and picks one."""
        if len(versions) == 1:
            return versions[0]
        owner = lax.axis_index(self.axes) // (self.deal.rows * self.deal.columns)
        own = kinds.reshape(self.owners, -1)[owner]
        return lax.select_n(lax.broadcast_in_dim(own, versions[0].shape, (axis,)), *versions)

    def _order(self, kind: Tiling) -> list[int]:
        """The transposition from `[*senders, blocks, rows, columns]` to a matrix's order."""
        n, index = len(self._senders), self._senders.index
        return [n, *map(index, kind.row_axes), n + 1, *map(index, kind.column_axes), n + 2]

    def _assemble(self, parcels: jax.Array, kind: Tiling) -> jax.Array:
        grid = parcels.reshape(*map(lax.axis_size, self._senders), -1, kind.rows, kind.columns)
        return grid.transpose(self._order(kind)).reshape(-1, *kind.shape)

    def _take_apart(self, blocks: jax.Array, kind: Tiling) -> jax.Array:
        order = self._order(kind)
        grid = (*map(lax.axis_size, self._senders), len(blocks), kind.rows, kind.columns)
        return blocks.reshape([grid[axis] for axis in order]).transpose(np.argsort(order))
