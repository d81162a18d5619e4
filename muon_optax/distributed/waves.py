"""Orthogonalizes every block of many leaves, in waves that bound temporary memory."""

import collections
import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp

from muon_optax.distributed.buckets import Method, orthogonalize_stacks
from muon_optax.distributed.cutting import Cutter
from muon_optax.distributed.placement import Placement
from muon_optax.distributed.stacks import MeshAxes, Tiling, never, unstack


class _Span(NamedTuple):
    """Some consecutive matrices of one leaf."""

    leaf: int
    start: int
    stop: int


@functools.partial(jax.jit, static_argnums=(1, 2))
def orthogonalize_leaves(
    leaves: list[jax.Array], placement: Placement, method: Method
) -> list[jax.Array]:
    """Orthogonalizes every block of some float32 leaves, wherever `placement` says they lie."""
    on_shards = functools.partial(_orthogonalize_shards, placement=placement, method=method)
    return placement.run(lambda shards: [on_shards(shards)], leaves, like=[leaves])[0]


def _orthogonalize_shards(
    shards: list[jax.Array], placement: Placement, method: Method
) -> list[jax.Array]:
    method = dataclasses.replace(method, opaque=placement.opaque)
    cutters = [Cutter.of(blocks) for blocks in placement.blocks]
    matrices = [cutter.to_matrices(x) for cutter, x in zip(cutters, shards, strict=True)]
    if placement.opaque:  # Stacking leaves whose shardings are unknown could gather them all.
        results = [
            _wave([x], [cutter], placement.axes, method)[0]
            for x, cutter in zip(matrices, cutters, strict=True)
        ]
    else:
        results = _in_waves(matrices, cutters, placement.axes, method)
    return [cutter.from_matrices(x) for cutter, x in zip(cutters, results, strict=True)]


def _in_waves(
    matrices: list[jax.Array], cutters: list[Cutter], axes: MeshAxes, method: Method
) -> list[jax.Array]:
    results = [jnp.zeros_like(x) for x in matrices]
    gates: dict[frozenset[str], _Gate] = collections.defaultdict(_Gate)
    for spans, size in _waves(cutters, axes, method.options.bucket_bytes):
        inputs = [matrices[leaf][start:stop] for leaf, start, stop in spans]
        # Inside a user's shard_map, a value may only depend on others that vary as it does.
        gate = gates[jax.typeof(inputs[0]).manual_axis_type.varying]
        inputs = gate.admit(inputs, size, method.options.bucket_bytes)
        outputs = _wave(inputs, [cutters[span.leaf] for span in spans], axes, method)
        gate.running.append(outputs[0])
        for span, output in zip(spans, outputs, strict=True):
            results[span.leaf] = results[span.leaf].at[span.start : span.stop].set(output)
    return results


@dataclasses.dataclass
class _Gate:
    """Holds a wave back until earlier ones are done, once they fill the cap.

    XLA would otherwise start every wave at once, and it drops optimization barriers before it
    schedules for the CPU. So the wait is a real dependency, on a condition that never holds.
    """

    running: list[jax.Array] = dataclasses.field(default_factory=list)
    held: int = 0
    closed: jax.Array | None = None

    def admit(self, inputs: list[jax.Array], size: int, cap: int) -> list[jax.Array]:
        if self.running and self.held + size > cap:
            self.closed = jnp.stack([never(x) for x in self.running]).any()
            self.running, self.held = [], 0
        self.held += size
        return inputs if self.closed is None else [jnp.where(self.closed, 0, x) for x in inputs]


def _tilings(cutter: Cutter, axes: MeshAxes) -> list[Tiling]:
    """The tiling of each stack that `cutter.cut` gives."""
    busy = {name for over in cutter.blocks.spec for name in over} - set(cutter.spare_axes)
    spare = tuple(name for name in axes if name not in busy)
    return [
        Tiling(rows, columns, cutter.row_axes, cutter.column_axes, spare)
        for _, rows, columns in cutter.shapes
    ]


def _waves(cutters: list[Cutter], axes: MeshAxes, cap: int) -> Iterator[tuple[list[_Span], int]]:
    """Deals matrices into waves, each with its size in bytes a device.

    Leaves whose largest blocks share a bucket go together. A wave has as many blocks for every
    device as fit the cap, and at least one.
    """
    groups = collections.defaultdict(list)
    # Like leaves are kept side by side, so that most waves have code for one kind only.
    kinds = list(dict.fromkeys(cutters))
    for leaf, cutter in sorted(enumerate(cutters), key=lambda pair: kinds.index(pair[1])):
        buckets = [tiling.bucket for tiling in _tilings(cutter, axes)]
        main = max(buckets, key=lambda bucket: bucket.rows * bucket.columns)
        pairs = list(zip(cutter.shapes, buckets, strict=True))
        blocks = sum(shape[0] for shape, bucket in pairs if bucket == main)
        size = sum(4 * shape[0] * bucket.rows * bucket.columns for shape, bucket in pairs)
        groups[main, cutter.blocks.mesh_axes(cutter.blocks.batch_axes), cutter.spare_axes].append(
            (leaf, blocks, size // blocks)
        )

    for (bucket, *_), members in groups.items():
        block_bytes = max(size for _, _, size in members)
        quota = bucket.devices * max(1, cap // block_bytes)
        spans: list[_Span] = []
        used = 0
        for leaf, blocks, _ in members:
            start = 0
            while start < cutters[leaf].count:
                if spans and used + blocks > quota:
                    yield spans, math.ceil(used / bucket.devices) * block_bytes
                    spans, used = [], 0
                stop = min(cutters[leaf].count, start + max(1, (quota - used) // blocks))
                spans.append(_Span(leaf, start, stop))
                used, start = used + (stop - start) * blocks, stop
        yield spans, math.ceil(used / bucket.devices) * block_bytes


def _wave(
    matrices: list[jax.Array], cutters: list[Cutter], axes: MeshAxes, method: Method
) -> list[jax.Array]:
    """Cuts, orthogonalizes and joins. Like leaves whose cut communicates are cut together."""
    groups = collections.defaultdict(list)
    for index, cutter in enumerate(cutters):
        groups[cutter if cutter.crosses else index].append(index)
    stacks, tilings = [], []
    for indices in groups.values():
        stacks += cutters[indices[0]].cut(jnp.concatenate([matrices[i] for i in indices]))
        tilings += _tilings(cutters[indices[0]], axes)
    done = iter(orthogonalize_stacks(stacks, tilings, method))
    results: dict[int, jax.Array] = {}
    for indices in groups.values():
        cutter = cutters[indices[0]]
        joined = cutter.join([next(done) for _ in cutter.shapes])
        results.update(zip(indices, unstack(joined, [matrices[i] for i in indices]), strict=True))
    return [results[index] for index in range(len(matrices))]
