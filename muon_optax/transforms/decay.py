"""Weight decay on some leaves, plain or cautious."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from muon_optax._common.paths import Leaves, PyTree, flatten, parent
from muon_optax.layout.routes import Layout, Route, resolve
from muon_optax.transforms.options import need_params
from muon_optax.transforms.rounding import rounded
from muon_optax.transforms.schedules import ScheduleState, as_schedule


def add_decay(
    weight_decay: optax.ScalarOrSchedule,
    mask: Any,
    layout: Layout,
    applies: Callable[[Route], bool],
    cautious: bool = False,
) -> optax.GradientTransformation:
    """Adds `weight_decay * p` to the leaves that are in the mask and whose route `applies`.

    Cautious decay (Chen et al.) acts only where the weight and the update agree in sign, so
    that it never works against the step.
    """
    rate = as_schedule("weight_decay", weight_decay)
    off = isinstance(weight_decay, int | float) and weight_decay == 0

    def decayed(leaves: Leaves, tree: PyTree) -> list[str]:
        routes = resolve(leaves, layout)
        chosen = {p: r.decay for p, r in routes.items()} if mask is None else _read(mask, tree)
        return [path for path, route in routes.items() if chosen[path] and applies(route)]

    def init(params: PyTree) -> ScheduleState:
        decayed(flatten(params), params)  # A bad mask fails here, not at the first step.
        return ScheduleState(jnp.zeros((), jnp.int32))

    def update(updates: PyTree, state: ScheduleState, params: Any = None) -> tuple[PyTree, Any]:
        new_state = ScheduleState(jnp.asarray(optax.safe_increment(state.count)))
        if off:
            return updates, new_state
        need_params(params, "Weight decay")
        leaves, strength, changes = flatten(updates), rate(state.count), {}
        for path, weight in flatten(params).pick(decayed(leaves, params), "params").items():
            u = leaves.values[path]
            p = jnp.asarray(weight, u.dtype)
            if cautious:
                p = jnp.where(jnp.sign(u) * jnp.sign(p) >= 0, p, 0)
            changes[path] = rounded(u) + rounded(strength.astype(u.dtype) * p)
        return leaves.replace(changes), new_state

    return optax.GradientTransformation(init, update)


def _read(mask: Any, params: PyTree) -> dict[str, bool]:
    """The user's mask by path. As in Optax, one entry may stand for a whole subtree."""
    paths = list(flatten(params).values)
    if not paths:
        return {}
    # An Equinox module of booleans is callable too, but is no function.
    is_function = callable(mask) and jax.tree.leaves(mask) == [mask]
    entries = flatten(mask(params) if is_function else mask).values
    if "" in entries and paths != [""]:
        raise ValueError(
            "weight_decay_mask is one value, but must be a tree of booleans like the parameters. "
            "If it is a function under optax.inject_hyperparams, add "
            'static_args="weight_decay_mask".'
        )
    chosen = {}
    for path in paths:
        key = path
        while key and key not in entries:
            key = parent(key)
        entry = entries.get(key)
        if not isinstance(entry, bool | np.bool_):
            raise ValueError(f"weight_decay_mask needs a bool for leaf {path!r}, got {entry!r}.")
        chosen[path] = bool(entry)
    return chosen
