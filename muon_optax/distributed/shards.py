"""A leaf's blocks as one device sees them, and sums over blocks that span devices."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from muon_optax.layout.blocks import Blocks

MeshAxes = tuple[str, ...]
Spec = tuple[MeshAxes, ...]  # For each axis of a leaf, the mesh axes that shard it.


@dataclasses.dataclass(frozen=True)
class ShardedBlocks(Blocks):
    """A leaf's blocks on a mesh. The methods act on one device's shard, inside `Placement.run`.

    Attributes:
        spec: The mesh axes that shard each axis.
    """

    spec: Spec

    def mesh_axes(self, axes: tuple[int, ...]) -> MeshAxes:
        """The mesh axes that shard any of `axes`."""
        return tuple(name for axis in axes for name in self.spec[axis])

    def local_size(self, axis: int) -> int:
        """The length of an axis on one device."""
        return self.shape[axis] // lax.axis_size(self.spec[axis])

    def by_output(self, factors: Sequence[float]) -> jax.Array | float:
        """Spreads a factor for each of `fan_outs` over the outputs, to multiply the shard by."""
        if len(set(factors)) == 1:
            return factors[0]
        per_output = jnp.array([*factors, 0.0], jnp.float32)[self._own_block_ids()]
        expanded = jnp.expand_dims(per_output, range(per_output.ndim, len(self.shape)))
        return jnp.moveaxis(expanded, range(per_output.ndim), self.out_axes)

    def output_sums(self, x: jax.Array) -> jax.Array:
        """Sums over the inputs, on all devices. The input axes are kept, with length one."""
        return lax.psum(x.sum(self.in_axes, keepdims=True), self.mesh_axes(self.in_axes))

    def block_sums(self, per_output: jax.Array) -> jax.Array:
        """Adds up what `output_sums` gave within each block, and tells every output its total."""
        over = self.mesh_axes(self.out_axes)
        if self.is_whole:
            return lax.psum(per_output.sum(self.out_axes, keepdims=True), over)
        ids, front = self._own_block_ids(), range(len(self.out_axes))
        values = jnp.moveaxis(per_output, self.out_axes, front)
        totals = jnp.zeros((len(self.fan_outs) + 1, *values.shape[len(front) :]), values.dtype)
        return jnp.moveaxis(lax.psum(totals.at[ids].add(values), over)[ids], front, self.out_axes)

    def _own_block_ids(self) -> jax.Array:
        local = jnp.asarray(self.block_ids(), jnp.int32)
        for position, axis in enumerate(self.out_axes):
            if self.spec[axis]:
                size = self.local_size(axis)
                start = lax.axis_index(self.spec[axis]) * size
                local = lax.dynamic_slice_in_dim(local, start, size, position)
        return local
