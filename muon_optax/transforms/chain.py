"""Runs pieces of an optimizer over one tree, whose routes are resolved once.

Optax hands every transformation of a chain a bare tree, so each would have to find out again
which leaf is a matrix, and where it lies. A `Piece` is a transformation that is told: it gets
the leaves by path, and a `RoutedTree` that all pieces of the step share. `mx.muon` runs six of
them; each public piece, such as `mx.scale_by_adam`, is one of them alone.

The pieces do a leaf's arithmetic in small jitted functions, so that leaves of one shape are
traced once between them. The compiler inlines the calls.
"""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from muon_optax._common.paths import Leaves, PyTree, flatten
from muon_optax.distributed.placement import Placement, place
from muon_optax.layout.routes import Layout, check_layout, resolve
from muon_optax.transforms.options import need_params
from muon_optax.transforms.state import CONVERT

ByPath = dict[str, jax.Array]


class RoutedTree:
    """What the pieces of one `init` or `update` know about the tree.

    Attributes:
        leaves: The weights at `init`, and the gradients at `update`, as they were given.
        routes: Each leaf's route.
        matrices: The rules of Muon's leaves.
        aux: The paths of the other leaves.
        shardings: The user's `shardings=`.
        params: The weights, or None if `update` was called without them.
        count: In a chain's `update`, the steps so far, for pieces that keep no count.
    """

    def __init__(self, tree: PyTree, layout: Layout, shardings: PyTree, params: PyTree) -> None:
        self.leaves = flatten(tree)
        self.routes = resolve(self.leaves, layout)
        self.matrices = {p: r.matrix for p, r in self.routes.items() if r.matrix is not None}
        self.aux = [path for path in self.routes if path not in self.matrices]
        self.shardings, self.params = shardings, params
        self.count: jax.Array | None = None
        self._placement: Placement | None = None

    def placement(self, values: ByPath) -> Placement:
        """Where Muon's leaves lie, from the types of the first `values` that it is asked about."""
        if self._placement is None:
            self._placement = place(values, self.matrices, self.shardings)
        return self._placement

    def weights(self, paths: Iterable[str], who: str) -> ByPath:
        """Some of the weights; or an error that says `who` needs them."""
        need_params(self.params, who)
        return self._weights.pick(paths, "params")

    @functools.cached_property
    def _weights(self) -> Leaves:
        return flatten(self.params)


class Piece(NamedTuple):
    """A transformation of a routed tree. `update` returns only the leaves that it changes."""

    init: Callable[[RoutedTree], Any]
    update: Callable[[ByPath, Any, RoutedTree], tuple[ByPath, Any]]


def chain(**pieces: Piece) -> Piece:
    """Runs pieces in order and in float32, and returns updates in the gradients' dtype.

    The state is a plain dict by name: `flax.serialization` cannot store the `OrderedDict` of
    `optax.named_chain`. The last piece's state holds the count that the others may read.
    """

    def init(tree: RoutedTree) -> dict[str, Any]:
        return {name: piece.init(tree) for name, piece in pieces.items()}

    def update(grads: ByPath, state: Any, tree: RoutedTree) -> tuple[ByPath, dict[str, Any]]:
        if not (isinstance(state, Mapping) and state.keys() >= pieces.keys()):
            raise ValueError(f"This is another optimizer's state. {CONVERT}")
        tree.count = state[list(pieces)[-1]].count
        updates = {path: jnp.asarray(g, jnp.float32) for path, g in grads.items()}
        new_state = {}
        for name, piece in pieces.items():
            changes, new_state[name] = piece.update(updates, state[name], tree)
            updates |= changes
        return {p: _cast(u, jnp.result_type(grads[p])) for p, u in updates.items()}, new_state

    return Piece(init, update)


def as_transformation(
    piece: Piece, layout: Layout, shardings: PyTree = None
) -> optax.GradientTransformationExtraArgs:
    """The piece as Optax knows it. Extra arguments, which are for others in a chain, pass by."""
    check_layout(layout)

    def init(params: PyTree) -> Any:
        return piece.init(RoutedTree(params, layout, shardings, params))

    def update(updates: PyTree, state: Any, params: Any = None, **_: Any) -> tuple[PyTree, Any]:
        tree = RoutedTree(updates, layout, shardings, params)
        changes, state = piece.update(tree.leaves.values, state, tree)
        return tree.leaves.replace(changes), state

    return optax.GradientTransformationExtraArgs(init, update)


@jax.custom_jvp
def unfused(product: jax.Array) -> jax.Array:
    """`product`, which the compiler can no longer fuse into a following sum.

    A fused multiply-add rounds once, not twice, and whether the compiler makes one depends on the
    code around. That would part a run with master weights from the float32 one. Zero becomes −0,
    which changes nothing that it is added to.
    """
    return jnp.where(product == 0, -0.0, product)


# Left to itself the select would have no derivative at zero.
unfused.defjvps(lambda tangent, *_: tangent)


def saturated(x: jax.Array, grad: jax.Array, limit: float) -> jax.Array:
    """`x` within ±`limit`, so that a finite `grad` cannot overflow a state. Infinity stays."""
    return jnp.where(jnp.isfinite(grad), jnp.clip(x, -limit, limit), x)


@functools.partial(jax.jit, static_argnums=1)
def _cast(update: jax.Array, dtype: jnp.dtype) -> jax.Array:
    return unfused(update).astype(dtype)
