"""Orthogonalizes every block of many leaves, a batch of leaves at a time to bound memory.

This is the way in: leaves go down as values, and come back as values.

    orthogonalize_leaves   enters the mesh, and puts the leaves into batches
    cutting.Cutter         cuts a leaf's shard into stacks of blocks
    buckets                groups like blocks; `sharing` says who works on each, `owners` moves it
    linalg.iteration       iterates, with the products of a backend

Within a batch, the blocks go in waves through a loop, so a scanned leaf is compiled once.
"""

import dataclasses
import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jax import lax

from muon_optax._common.compat import varying_axes
from muon_optax.backends.choice import backend_for
from muon_optax.distributed.buckets import Method, indices_by, orthogonalize_stacks, storage_dtype
from muon_optax.distributed.cutting import Cutter
from muon_optax.distributed.placement import Arrays, Placement
from muon_optax.distributed.shards import MeshAxes
from muon_optax.distributed.stacks import Tiling, never, unstack

# Scanned leaves too large for the cap go this many to a batch, as an MLP's three do. A batch
# holds a copy of its leaves, but more blocks fill more devices, and share one compiled loop.
_STACKED_LEAVES = 3


@functools.partial(jax.jit, static_argnums=(1, 2))
def orthogonalize_leaves(leaves: Arrays, placement: Placement, method: Method) -> Arrays:
    """Orthogonalizes every block of some float32 leaves, wherever `placement` says they lie."""
    method = dataclasses.replace(method, opaque=placement.opaque)
    on_shards = functools.partial(_on_shards, placement=placement, method=method)
    return placement.run(on_shards, leaves, like=[leaves])[0]


def _on_shards(shards: Arrays, placement: Placement, method: Method) -> list[Arrays]:
    cutters, cap = [Cutter.of(blocks) for blocks in placement.blocks], method.options.bucket_bytes
    if method.opaque:  # Stacking leaves whose shardings are unknown could gather them all.
        batches = [([leaf], 0) for leaf in range(len(shards))]
    else:
        batches = list(_batches(cutters, placement.axes, cap))
    gates: dict[frozenset[str], _Gate] = {}
    results: dict[int, jax.Array] = {}
    for leaves, size in batches:
        inputs = [shards[leaf] for leaf in leaves]
        # Inside a user's shard_map, a value may only depend on others that vary as it does.
        gate = gates.setdefault(varying_axes(inputs[0]), _Gate())
        own = tuple(cutters[leaf] for leaf in leaves)
        outputs = _batch(inputs, gate.admit(size, cap), own, placement.axes, method)
        gate.running.append(outputs[0])
        results.update(zip(leaves, outputs, strict=True))
    return [[results[leaf] for leaf in range(len(shards))]]


@dataclasses.dataclass
class _Gate:
    """Holds a batch back until earlier ones are done, once they fill the cap.

    XLA would otherwise start every batch at once, and it drops optimization barriers before it
    schedules for the CPU. So the wait is a real dependency, on a condition that never holds.
    """

    running: list[jax.Array] = dataclasses.field(default_factory=list)
    held: int = 0
    closed: jax.Array | None = None

    def admit(self, size: int, cap: int) -> jax.Array | None:
        """What a batch of `size` bytes must wait for, if anything."""
        if self.running and self.held + size > cap:
            self.closed = jnp.stack([never(x) for x in self.running]).any()
            self.running, self.held = [], 0
        self.held += size
        return self.closed


def _tilings(cutter: Cutter, axes: MeshAxes) -> list[Tiling]:
    """The tiling of each stack that `cutter.cut` gives."""
    busy = {name for over in cutter.blocks.spec for name in over} - set(cutter.spare_axes)
    spare = tuple(name for name in axes if name not in busy)
    return [
        Tiling(rows, columns, cutter.row_axes, cutter.column_axes, spare)
        for _, rows, columns in cutter.shapes
    ]


def _batches(cutters: list[Cutter], axes: MeshAxes, cap: int) -> Iterator[tuple[list[int], int]]:
    """Puts leaves into batches, each with its size in bytes a device.

    Leaves whose largest blocks share a bucket go together. A batch has as many blocks for every
    device as fit the cap, and at least one.
    """
    groups: dict[tuple, list[tuple[int, int, int]]] = {}
    # Like leaves are kept side by side, so that most batches have code for one kind only.
    for cutter, leaves in indices_by(cutters).items():
        buckets = [tiling.bucket for tiling in _tilings(cutter, axes)]
        main = max(buckets, key=lambda bucket: bucket.rows * bucket.columns)
        pairs = list(zip(cutter.shapes, buckets, strict=True))
        blocks = sum(shape[0] for shape, bucket in pairs if bucket == main)
        size = sum(4 * shape[0] * bucket.rows * bucket.columns for shape, bucket in pairs)
        key = main, cutter.blocks.mesh_axes(cutter.blocks.batch_axes), cutter.spare_axes
        members = [(leaf, cutter.count * blocks, size // blocks) for leaf in leaves]
        groups.setdefault(key, []).extend(members)

    for (bucket, *_), members in groups.items():
        block_bytes = max(size for _, _, size in members)
        stacked = [blocks for leaf, blocks, _ in members if cutters[leaf].count > 1]
        fitting = bucket.devices * max(1, cap // block_bytes)
        quota = max(fitting, _STACKED_LEAVES * max(stacked, default=0))
        batch: list[int] = []
        used = 0
        for leaf, blocks, _ in members:
            if batch and used + blocks > quota:
                yield batch, -(-used // bucket.devices) * block_bytes
                batch, used = [], 0
            batch.append(leaf)
            used += blocks
        yield batch, -(-used // bucket.devices) * block_bytes


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _batch(
    shards: Arrays,
    closed: jax.Array | None,
    cutters: tuple[Cutter, ...],
    axes: MeshAxes,
    method: Method,
) -> Arrays:
    """Traces a batch for each platform. Only the one that is compiled for is lowered."""
    if closed is not None:
        shards = [jnp.where(closed, 0, x) for x in shards]
    matrices = [cutter.to_matrices(x) for cutter, x in zip(cutters, shards, strict=True)]
    cpu, tpu, gpu = (
        functools.partial(_cut_and_join, cutters, axes, method, platform)
        for platform in ("cpu", "tpu", "gpu")
    )
    done = lax.platform_dependent(matrices, cpu=cpu, tpu=tpu, default=gpu)
    return [cutter.from_matrices(x) for cutter, x in zip(cutters, done, strict=True)]


def _cut_and_join(
    cutters: tuple[Cutter, ...], axes: MeshAxes, method: Method, platform: str, matrices: Arrays
) -> Arrays:
    """Cuts, orthogonalizes and joins. Like leaves whose cut communicates are cut together."""
    backend = backend_for(method.options.plan, method.options.symmetric, platform)
    if method.opaque:
        backend = dataclasses.replace(backend, tile=None, kernel=None, loops=False)
    groups = list(indices_by([c if c.crosses else i for i, c in enumerate(cutters)]).values())
    stacks, tilings = [], []
    for indices in groups:
        own = _tilings(cutters[indices[0]], axes)
        dtype = storage_dtype(min(tiling.bucket.rows for tiling in own), method, backend)
        together = jnp.concatenate([matrices[i] for i in indices]).astype(dtype)
        stacks += cutters[indices[0]].cut(together)
        tilings += own
    done = iter(orthogonalize_stacks(stacks, tilings, method, backend))
    results: dict[int, jax.Array] = {}
    for indices in groups:
        cutter = cutters[indices[0]]
        joined = cutter.join([next(done) for _ in cutter.shapes])
        results.update(zip(indices, unstack(joined, [matrices[i] for i in indices]), strict=True))
    return [results[index].astype(x.dtype) for index, x in enumerate(matrices)]
