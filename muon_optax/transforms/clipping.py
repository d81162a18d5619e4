"""Gradient clipping for the auxiliary leaves."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from muon_optax._common.paths import PyTree, flatten
from muon_optax.distributed.placement import check_shards, named_shardings
from muon_optax.distributed.sums import square_sums
from muon_optax.layout.routes import Layout, aux_leaves, check_layout
from muon_optax.linalg.norms import root
from muon_optax.transforms.options import number
from muon_optax.transforms.state import Version
from muon_optax.transforms.tree_ops import scale_leaf


class ClipState(NamedTuple):
    """The last step's norms, before clipping, and the factor that was applied."""

    grad_norm: jax.Array
    aux_grad_norm: jax.Array
    clip_scale: jax.Array
    v1: Version = ()


def clip_by_global_norm(
    max_norm: ArrayLike | None, layout: Layout, *, shardings: PyTree = None
) -> optax.GradientTransformation:
    """Scales the auxiliary gradients by `min(1, max_norm / (aux_norm + 1e-6))`.

    `aux_norm` covers the auxiliary leaves alone. A Muon update's size does not depend on its
    gradient's, so those gradients need no clipping, and must not shrink the others. `metrics`
    reports the norm over all leaves too.

    Args:
        max_norm: The largest auxiliary norm. None reports the norms without clipping.
        layout: The same layout as every other piece gets.
        shardings: As for `muon_split`. With Auto mesh axes it makes the norms one all-reduce.
    """
    check_layout(layout)
    limit = None if max_norm is None else number("max_norm", max_norm, positive=True)

    def init(params: PyTree) -> ClipState:
        aux_leaves(flatten(params), layout)  # A bad layout fails here, not at the first step.
        norm, aux_norm, factor = (jnp.full((), value, jnp.float32) for value in (0, 0, 1))
        return ClipState(norm, aux_norm, factor)

    def update(updates: PyTree, state: ClipState, params: Any = None) -> tuple[PyTree, ClipState]:
        leaves = flatten(updates)
        aux = aux_leaves(leaves, layout)
        groups = [list(aux), [path for path in leaves.values if path not in aux]]
        given = named_shardings(shardings, list(leaves.values))
        check_shards(leaves.values, given)
        aux_sums, muon_sums = square_sums(
            [[leaves.values[path] for path in group] for group in groups],
            [[given[path] for path in group] for group in groups] if given else None,
        )
        aux_norm, factor = root(aux_sums), jnp.ones((), jnp.float32)
        if limit is not None:
            factor = jnp.minimum(factor, limit / (aux_norm + 1e-6))
            updates = leaves.replace({path: scale_leaf(g, factor) for path, g in aux.items()})
        return updates, ClipState(root(aux_sums + muon_sums), aux_norm, factor)

    return optax.GradientTransformation(init, update)
