"""The last piece of `muon`: a learning rate for each route, and Hyperball."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax

from muon_optax._common.paths import PyTree, flatten
from muon_optax.distributed.placement import Arrays, Placement, place
from muon_optax.distributed.shards import ShardedBlocks
from muon_optax.layout.routes import Layout, muon_leaves
from muon_optax.transforms.options import need_params
from muon_optax.transforms.rounding import rounded
from muon_optax.transforms.schedules import ScheduleState, as_schedule
from muon_optax.transforms.tree_ops import scale_leaf


def descend(
    learning_rate: optax.ScalarOrSchedule,
    aux_learning_rate: optax.ScalarOrSchedule,
    layout: Layout,
    hyperball: bool,
    shardings: PyTree,
) -> optax.GradientTransformation:
    """Multiplies each update by minus its route's rate, or takes a Hyperball step with it."""
    muon_rate = as_schedule("learning_rate", learning_rate)
    aux_rate = as_schedule("aux_learning_rate", aux_learning_rate)

    def init(params: PyTree) -> ScheduleState:
        return ScheduleState(jnp.zeros((), jnp.int32))

    def update(updates: PyTree, state: ScheduleState, params: Any = None) -> tuple[PyTree, Any]:
        leaves = flatten(updates)
        matrices = muon_leaves(leaves, layout)
        rate, aux = muon_rate(state.count), aux_rate(state.count)
        steps = {
            p: scale_leaf(u, -(rate if p in matrices else aux)) for p, u in leaves.values.items()
        }
        if hyperball and matrices:
            need_params(params, "Hyperball")
            weights = list(flatten(params).pick(matrices, "params").values())
            directions = [leaves.values[path] for path in matrices]
            placement = place(leaves.values, matrices, shardings)
            moves = _on_spheres(weights, directions, rate, placement)
            steps.update(zip(matrices, moves, strict=True))
        return leaves.replace(steps), ScheduleState(jnp.asarray(optax.safe_increment(state.count)))

    return optax.GradientTransformation(init, update)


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
    moved = w - rounded(rate * ratio(radius, size) * u)
    on_sphere = rounded(ratio(radius, norm(moved)) * moved) - w
    return jnp.where((radius == 0) | (size == 0), -rate * u, on_sphere)
