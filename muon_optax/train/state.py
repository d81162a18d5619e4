"""The arrays that a step reads and writes, and their way in and out of a Flax model."""

import difflib
import fnmatch
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import optax
from flax import linen, nnx
from jax.sharding import NamedSharding, PartitionSpec

Model = TypeVar("Model", bound=nnx.Module | linen.Module)


class TrainState(NamedTuple):
    """Everything on the devices that changes from step to step.

    Attributes:
        step: Steps taken, skipped ones included.
        params: The weights, frozen ones included, as nested dicts of arrays.
        extra: The model's other variables, such as batch statistics and NNX's random streams.
        opt_state: The optimizer's state.
        key: The random key, which each step splits.
    """

    step: jax.Array
    params: Any
    extra: Any
    opt_state: optax.OptState
    key: jax.Array

    @classmethod
    def create(
        cls,
        model: nnx.Module | linen.Module,
        tx: optax.GradientTransformation,
        *,
        seed: int = 0,
        wrt: Any = None,
    ) -> "TrainState":
        """The first state of a model.

        Args:
            model: An NNX module, or a Linen `module.bind(variables)`.
            tx: The optimizer.
            seed: Seeds the random key.
            wrt: The same as `make_train_step` gets. The other weights have no optimizer state.
        """
        params, extra = variables_of(model)
        opt_state = tx.init(only(params, trained_paths(model, wrt)))
        state = cls(jnp.zeros((), jnp.int32), params, extra, opt_state, jax.random.key(seed))
        # The step donates its state, which must not take the model's own arrays with it.
        return jax.tree.map(jnp.copy, state)

    def merge(self, model: Model) -> Model:
        """A copy of `model` with this state's arrays, which the next step will delete."""
        return with_variables(model, self.params, self.extra)


def variables_of(model: nnx.Module | linen.Module) -> tuple[Any, Any]:
    """A model's weights and its other variables."""
    if isinstance(model, nnx.Module):
        params, extra = nnx.state(model, nnx.Param, ...)
        return nnx.to_pure_dict(params), nnx.to_pure_dict(extra)
    if not isinstance(model, linen.Module) or model.scope is None:
        raise TypeError(
            "expected an NNX module, or a Linen module bound with module.bind(variables), "
            f"not this {type(model).__name__}"
        )
    collections = dict(model.variables)
    return collections.pop("params"), collections


def with_variables(model: Any, params: Any, extra: Any, key: jax.Array | None = None) -> Any:
    """The inverse of `variables_of`. A Linen module draws all its random streams from `key`."""
    if isinstance(model, nnx.Module):
        return nnx.merge(nnx.graphdef(model), params, extra)
    # Linen falls back on the "params" stream for any name, "dropout" included.
    rngs = None if key is None else {"params": key}
    sown = [] if key is None else ["intermediates"]  # So that a loss function can read them.
    return model.bind({"params": params, **extra}, rngs=rngs, mutable=[*extra, *sown])


def path_of(keys: jax.tree_util.KeyPath) -> str:
    """A leaf's keys, joined by slashes."""
    return jax.tree_util.keystr(keys, simple=True, separator="/")


def by_path(tree: Any) -> dict[str, Any]:
    """The leaves of a tree, by their `path_of`."""
    return {path_of(keys): leaf for keys, leaf in jax.tree.leaves_with_path(tree)}


def matching(patterns: Sequence[str], paths: Sequence[str]) -> set[str]:
    """The paths that glob patterns match. A pattern that matches a module takes all of it."""
    found: set[str] = set()
    for pattern in patterns:
        these = {
            path
            for path in paths
            if fnmatch.fnmatchcase(path, pattern) or fnmatch.fnmatchcase(path, f"{pattern}/*")
        }
        if not these:
            near = difflib.get_close_matches(pattern, paths, n=3, cutoff=0)
            raise ValueError(f"{pattern!r} matches no weight; the nearest are {', '.join(near)}")
        found |= these
    return found


def trained_paths(model: nnx.Module | linen.Module, wrt: Any) -> set[str]:
    """The paths of the weights that `wrt` selects, as `make_train_step` describes it."""
    params = variables_of(model)[0]
    paths, patterns = list(by_path(params)), [wrt] if isinstance(wrt, str) else wrt
    if wrt is None:
        return set(paths)
    if isinstance(patterns, list | tuple) and all(isinstance(p, str) for p in patterns):
        found = matching(patterns, paths)
    elif isinstance(model, nnx.Module):
        found = set(by_path(nnx.to_pure_dict(nnx.state(model, nnx.All(nnx.Param, wrt)))))
    else:
        selects = nnx.filterlib.to_predicate(wrt)
        found = {p for p, leaf in by_path(params).items() if selects(tuple(p.split("/")), leaf)}
    if not found:
        raise ValueError(f"wrt={wrt!r} selects no weight, so there is nothing to train")
    return found


def only(params: Any, paths: set[str]) -> Any:
    """`params` with the other leaves hidden, as `optax.masked` hides them from an optimizer."""
    return jax.tree.map_with_path(
        lambda keys, leaf: leaf if path_of(keys) in paths else optax.MaskedNode(), params
    )


def overlaid(tree: Any, changes: Any) -> Any:
    """`tree` with the leaves that `changes` has, which is a part of such a tree."""
    new = by_path(changes)
    return jax.tree.map_with_path(lambda keys, leaf: new.get(path_of(keys), leaf), tree)


def state_shardings(state: TrainState, param_shardings: Any) -> TrainState:
    """A NamedSharding for each leaf of `state`, which may be abstract.

    A leaf with a weight's shape, whose path ends in that weight's path, is sharded like it. That
    is how Optax keeps moments. Everything else is replicated.

    Args:
        state: What `TrainState.create` returns, or its shapes.
        param_shardings: A NamedSharding for each leaf of `state.params`.

    Example:
        shardings = state_shardings(state, param_shardings)
        state = jax.device_put(state, shardings)
        step = make_train_step(model, loss_fn, tx, shardings=shardings)
    """
    shardings = jax.tree.leaves(param_shardings)
    weights = {
        (path, weight.shape): sharding
        for (path, weight), sharding in zip(by_path(state.params).items(), shardings, strict=True)
    }
    replicated = NamedSharding(shardings[0].mesh, PartitionSpec())

    def sharding_of(keys: jax.tree_util.KeyPath, leaf: jax.Array) -> NamedSharding:
        endings = ((path_of(keys[start:]), leaf.shape) for start in range(len(keys)))
        return next((weights[ending] for ending in endings if ending in weights), replicated)

    return jax.tree.map_with_path(sharding_of, state)


def placed(shapes: Any, shardings: Any) -> Any:
    """A tree of shapes, with these shardings."""
    return jax.tree.map(
        lambda x, sharding: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
        shapes,
        shardings,
    )


def shardings_of(tree: Any) -> Any:
    """The sharding of each array, or of each `placed` shape."""
    return jax.tree.map(lambda x: x.sharding, tree)
