"""Hyperball (Wen et al.): each Muon block moves on the sphere of its own Frobenius norm.

    moved = w - rate * |w| * update / |update|
    w = |w| * moved / |moved|

The rate is then the angle by which a block turns, which weight decay otherwise sets only slowly.
A block that starts at zero, such as LoRA's B, has no sphere. It takes plain steps for good; and
as its first step hides that it was ever zero, the state remembers it.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from muon_optax._common.paths import PyTree
from muon_optax.distributed.placement import Arrays, Placement, put
from muon_optax.distributed.shards import ShardedBlocks
from muon_optax.linalg.norms import sqrt
from muon_optax.transforms.chain import ByPath, RoutedTree, unfused
from muon_optax.transforms.state import Version, check_by_output, zeros_like

# Weights of this RMS or less stand for zero: nobody means to keep a matrix that small.
_ZERO_RMS = 1e-5


class HyperballState(NamedTuple):
    """The step count; and for each of Muon's leaves, the outputs whose block was ever zero.

    Format 1 was a `ScheduleState`, with the count alone.
    """

    count: jax.Array  # type: ignore[assignment]
    free: PyTree
    v2: Version = ()


def start_hyperball(tree: RoutedTree) -> HyperballState:
    """No block is free yet: the weights at `init` need not be the ones that are trained."""
    count, weights = jnp.zeros((), jnp.int32), tree.leaves.values
    if not weights:
        # `optax.tree.map_params` probes with an empty tree; one leaf stands for any list.
        return HyperballState(count, jnp.zeros(()))
    false = put({path: zeros_like(weights[path], bool) for path in tree.matrices}, tree.shardings)
    pairs = zip(false.values(), tree.placement(weights).blocks, strict=True)
    return HyperballState(count, [x.any(blocks.in_axes, keepdims=True) for x, blocks in pairs])


def hyperball_steps(
    updates: ByPath, rates: dict[str, jax.Array], state: Any, tree: RoutedTree
) -> tuple[ByPath, Any]:
    """The steps of Muon's leaves, at the rates of their roles, and the state with its new flags.

    A state of format 1 stays one, and has no free blocks.
    """
    directions = {path: updates[path] for path in tree.matrices}
    placement = tree.placement(directions)
    weights = list(tree.weights(directions, "Hyperball").values())
    free = state.free if isinstance(state, HyperballState) else []
    if isinstance(state, HyperballState):
        check_by_output(free, directions, placement, "hyperball=True")
    roles = tuple(tree.routes[path].role for path in directions)
    steps, free = _on_spheres(weights, list(directions.values()), free, rates, roles, placement)
    return dict(zip(directions, steps, strict=True)), state._replace(free=free) if free else state


@functools.partial(jax.jit, static_argnums=(4, 5))
def _on_spheres(
    weights: Arrays,
    directions: Arrays,
    free: Arrays,
    rates: dict[str, jax.Array],
    roles: tuple[str, ...],
    placement: Placement,
) -> list[Arrays]:
    def on_shards(weights: Arrays, directions: Arrays, free: Arrays, rates: Any) -> list[Arrays]:
        results = [
            _on_sphere(weights[i], directions[i], free[i] if free else False, rates[role], blocks)
            for i, (role, blocks) in enumerate(zip(roles, placement.blocks, strict=True))
        ]
        return [[step for step, _ in results], [flags for _, flags in results] if free else []]

    return placement.run(on_shards, weights, directions, free, rates, like=[directions, free])


@functools.partial(jax.jit, static_argnums=4)
def _on_sphere(
    weight: jax.Array, u: jax.Array, free: jax.Array, rate: jax.Array, blocks: ShardedBlocks
) -> tuple[jax.Array, jax.Array]:
    def norm(x: jax.Array) -> jax.Array:
        return sqrt(blocks.block_sums(blocks.output_sums(x * x)))

    def ratio(a: jax.Array, b: jax.Array) -> jax.Array:
        return a / jnp.where(b == 0, 1, b)

    w = weight.astype(u.dtype)
    radius, size = norm(w), norm(u)
    free |= radius <= blocks.by_output(
        [_ZERO_RMS * (blocks.fan_in * fan_out) ** 0.5 for fan_out in blocks.fan_outs]
    )
    moved = w - unfused(rate * ratio(radius, size) * u)
    on_sphere = unfused(ratio(radius, norm(moved)) * moved) - w
    return jnp.where(free | (size == 0), -rate * u, on_sphere), free
