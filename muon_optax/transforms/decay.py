"""Weight decay on some leaves, plain or cautious."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax

from muon_optax._common.checks import check
from muon_optax._common.paths import PyTree, flatten, is_function, nearest
from muon_optax.transforms.chain import ByPath, Piece, RoutedTree, unfused
from muon_optax.transforms.options import need_params
from muon_optax.transforms.schedules import ScheduleState, advance, as_schedule


def decay_piece(
    weight_decay: optax.ScalarOrSchedule,
    mask: Any,
    *,
    matrices: bool,
    aux: bool,
    cautious: bool = False,
) -> Piece:
    """Adds `weight_decay * weight` to the updates of the leaves that are in the mask.

    Args:
        weight_decay: A number or a schedule.
        mask: The user's mask, or None for the routes' own.
        matrices: Whether Muon's leaves decay here.
        aux: Whether the auxiliary leaves do.
        cautious: Whether to decay only where the weight and the update agree in sign, so that
            decay never works against the step (Chen et al., "Cautious Weight Decay").
    """
    strength = as_schedule("weight_decay", weight_decay)
    is_zero = isinstance(weight_decay, int | float) and weight_decay == 0

    def decayed(tree: RoutedTree) -> list[str]:
        if mask is None:
            chosen = {path: route.decay for path, route in tree.routes.items()}
        else:
            chosen = _read_mask(mask, tree.params, list(tree.routes))
        return [p for p in tree.routes if chosen[p] and (matrices if p in tree.matrices else aux)]

    def init(tree: RoutedTree) -> ScheduleState:
        decayed(tree)  # A bad mask fails here, not at the first step.
        return ScheduleState.start()

    def update(updates: ByPath, state: ScheduleState, tree: RoutedTree) -> tuple[ByPath, Any]:
        changes = {}
        if not is_zero and (matrices or aux):
            need_params(tree.params, "Weight decay")
            now = strength(state.count)
            for path, weight in tree.weights(decayed(tree), "Weight decay").items():
                changes[path] = _add_decay(updates[path], weight, now, bool(cautious))
        return changes, ScheduleState(advance(state.count))

    return Piece(init, update)


@functools.partial(jax.jit, static_argnums=3)
def _add_decay(
    update: jax.Array, weight: jax.Array, strength: jax.Array, cautious: bool
) -> jax.Array:
    weight = weight.astype(update.dtype)
    if cautious:
        weight = jnp.where(jnp.sign(update) * jnp.sign(weight) >= 0, weight, 0)
    return unfused(update) + unfused(strength * weight)


def _read_mask(mask: Any, params: PyTree, paths: list[str]) -> dict[str, bool]:
    """The user's mask by path. As in Optax, one entry may stand for a whole subtree."""
    if not paths:
        return {}
    entries = flatten(mask(params) if is_function(mask) else mask).values
    if "" in entries and paths != [""] and not is_function(mask):
        raise ValueError(
            "weight_decay_mask is one value, but must be a tree of booleans like the parameters. "
            "If it is a function under optax.inject_hyperparams, add "
            'static_args="weight_decay_mask" (or "mask").'
        )
    chosen = {}
    for path in paths:
        key = nearest(path, entries)
        entry = None if key is None else entries[key]
        try:
            chosen[path] = check("entry", entry, bool)
        except TypeError:
            raise ValueError(
                f"weight_decay_mask needs a bool for leaf {path!r}, got {entry!r}."
            ) from None
    return chosen
