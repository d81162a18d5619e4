"""The last piece of `muon`: a learning rate for each route, and Hyperball."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax

from muon_optax.distributed.placement import Arrays, Placement
from muon_optax.distributed.shards import ShardedBlocks
from muon_optax.transforms.chain import ByPath, Piece, RoutedTree, unfused
from muon_optax.transforms.schedules import ScheduleState, advance, as_schedule


def learning_rate_piece(
    learning_rate: optax.ScalarOrSchedule,
    aux_learning_rate: optax.ScalarOrSchedule | None,
    hyperball: bool,
) -> Piece:
    """Multiplies each update by minus its route's rate, or takes a Hyperball step with it."""
    muon_rate = aux_rate = as_schedule("learning_rate", learning_rate)
    if aux_learning_rate is not None:
        aux_rate = as_schedule("aux_learning_rate", aux_learning_rate)

    def update(updates: ByPath, state: ScheduleState, tree: RoutedTree) -> tuple[ByPath, Any]:
        rate, minus_aux = muon_rate(state.count), -aux_rate(state.count)
        steps = {path: updates[path] * minus_aux for path in tree.aux}
        directions = {path: updates[path] for path in tree.matrices}
        if hyperball and directions:
            weights = list(tree.weights(directions, "Hyperball").values())
            placement = tree.placement(directions)
            moves = _on_spheres(weights, list(directions.values()), rate, placement)
            steps.update(zip(directions, moves, strict=True))
        else:
            minus = -rate
            steps.update({path: u * minus for path, u in directions.items()})
        return steps, ScheduleState(advance(state.count))

    return Piece(lambda tree: ScheduleState.start(), update)


@functools.partial(jax.jit, static_argnums=3)
def _on_spheres(
    weights: Arrays, directions: Arrays, rate: jax.Array, placement: Placement
) -> Arrays:
    def on_shards(weights: Arrays, directions: Arrays, rate: jax.Array) -> list[Arrays]:
        leaves = zip(weights, directions, placement.blocks, strict=True)
        return [[_hyperball(w.astype(u.dtype), u, rate.astype(u.dtype), b) for w, u, b in leaves]]

    return placement.run(on_shards, weights, directions, rate, like=[directions])[0]


def _hyperball(w: jax.Array, u: jax.Array, rate: jax.Array, blocks: ShardedBlocks) -> jax.Array:
    """Moves each block by `rate` times its norm, and back onto the sphere of that norm."""

    def norm(x: jax.Array) -> jax.Array:
        return jnp.sqrt(blocks.block_sums(blocks.output_sums(x * x)))

    def ratio(a: jax.Array, b: jax.Array) -> jax.Array:
        return a / jnp.where(b == 0, 1, b)

    radius, size = norm(w), norm(u)
    moved = w - unfused(rate * ratio(radius, size) * u)
    on_sphere = unfused(ratio(radius, norm(moved)) * moved) - w
    return jnp.where((radius == 0) | (size == 0), -rate * u, on_sphere)
