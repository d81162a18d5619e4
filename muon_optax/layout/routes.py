"""Applies a layout to a tree: for each leaf, who updates it and whether it decays."""

import dataclasses
import difflib
import fnmatch
import re
from collections.abc import Callable, Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp

from muon_optax._common.paths import Leaves, PyTree, flatten
from muon_optax.layout import equinox, names, policy
from muon_optax.layout.axes import Shape
from muon_optax.layout.policy import POLICIES, Kind, Reading
from muon_optax.layout.rules import AUX, Aux, Matrix, Rule, Split, matrix_axes
from muon_optax.layout.unsettled import unsettled_error


@dataclasses.dataclass(frozen=True)
class Route:
    """Where one leaf goes.

    Attributes:
        matrix: How Muon reads it, or None if Adam updates it.
        decay: Its entry in the default decay mask.
        role: What it is in the model, whichever way it is routed.
    """

    matrix: Matrix | None
    decay: bool
    role: Literal["hidden", "embedding", "head", "vector"]


@dataclasses.dataclass(frozen=True)
class ModelLayout:
    """The routes of one model's leaves, as `layout_of` returns them."""

    routes: tuple[tuple[str, Route], ...]


Layout = str | Aux | ModelLayout | Mapping[str, Rule] | Callable[[str, Any], Rule | None] | None


def check_layout(layout: Layout) -> None:
    """Refuses what is no layout, before any tree is seen."""
    if isinstance(layout, str):
        if layout not in POLICIES:
            raise ValueError(f"Unknown layout {layout!r}; the policies are {list(POLICIES)}.")
    elif isinstance(layout, Mapping):
        for pattern, rule in layout.items():
            if not isinstance(pattern, str):
                raise TypeError(f"A layout's keys are glob patterns, got {pattern!r}.")
            _check_rule(rule, pattern)
    elif not (isinstance(layout, Aux | ModelLayout | None) or callable(layout)):
        raise TypeError(
            f"A layout is None, one of {list(POLICIES)}, mx.AUX, a dict of glob patterns, a "
            f"function of path and leaf, or what mx.layout_of returns; got {layout!r}. For one "
            'rule on many leaves, write {"*kernel": mx.Matrix()}.'
        )


def _check_rule(rule: Any, where: str) -> None:
    if not isinstance(rule, Rule):
        advice = "mx.Matrix(split=...)" if isinstance(rule, Split) else "mx.Matrix(...) or mx.AUX"
        raise TypeError(f"The layout gives {rule!r} for {where!r}; write {advice}.")


def resolve(leaves: Leaves, layout: Layout) -> dict[str, Route]:
    """The route of every leaf, by path."""
    if not leaves.values:
        return {}
    shapes = shapes_of(leaves)
    if isinstance(layout, ModelLayout):
        return _look_up(layout, shapes)
    rules: dict[str, Rule] = {}
    if isinstance(layout, Aux):
        rules = dict.fromkeys(shapes, AUX)
    elif isinstance(layout, Mapping):
        rules = match(layout, list(shapes), leaves.hidden)
    elif callable(layout):
        for path, value in leaves.values.items():
            rule = layout(path, jax.ShapeDtypeStruct(shapes[path], jnp.result_type(value)))
            if rule is not None:
                _check_rule(rule, path)
                rules[path] = rule
    readings = policy.read(shapes, equinox.known_leaves(leaves), rules)
    return decide(shapes, readings, rules, layout if isinstance(layout, str) else "hidden_2d")


def shapes_of(leaves: Leaves) -> dict[str, Shape]:
    """The leaves' shapes. Refuses leaves that are not real floating-point arrays."""
    for path, value in leaves.values.items():
        dtype = getattr(value, "dtype", None)
        if not (isinstance(value, float) or (dtype and jnp.issubdtype(dtype, jnp.floating))):
            raise TypeError(
                f"Leaf {path!r} is {dtype or type(value).__name__}, but only real floating-point "
                "arrays can be optimized. Leave it out of the parameters (nnx.Param, eqx.filter), "
                "or give it another optimizer with optax.partition."
            )
    return {path: tuple(getattr(value, "shape", ())) for path, value in leaves.values.items()}


def match(
    patterns: Mapping[str, Rule], paths: list[str], hidden: tuple[str, ...] = ()
) -> dict[str, Rule]:
    """Gives each path the rule of the first pattern that matches it.

    A pattern must have an effect, unless it may be meant for one of the `hidden` paths. Each of
    those is a masked leaf or a whole masked subtree: the two look the same.
    """
    rules: dict[str, Rule] = {}
    for pattern, rule in patterns.items():
        fresh = [p for p in paths if p not in rules and fnmatch.fnmatchcase(p, pattern)]
        if not fresh and not any(_may_match_within(pattern, path) for path in hidden):
            matching(pattern, paths)
            raise ValueError(
                f"The pattern {pattern!r} has no effect: earlier patterns take every leaf that it "
                "matches, and the first match wins. Move it up, or remove it."
            )
        rules.update(dict.fromkeys(fresh, rule))
    return rules


def _may_match_within(pattern: str, path: str) -> bool:
    literal = re.split(r"[*?\[]", pattern)[0]
    inside = literal.startswith(path + "/") or (literal != pattern and path.startswith(literal))
    return fnmatch.fnmatchcase(path, pattern) or (inside and not names.is_leaf_name(path))


def matching(pattern: str, paths: list[str]) -> list[str]:
    """The paths that a glob pattern matches: at least one, or an error."""
    found = [path for path in paths if fnmatch.fnmatchcase(path, pattern)]
    if not found:
        nearest = difflib.get_close_matches(pattern.replace("*", ""), paths, n=3, cutoff=0)
        raise ValueError(
            f"The pattern {pattern!r} matches no leaf. It must match a whole path, and * crosses "
            f"slashes. The nearest paths are {nearest}."
        )
    return found


def decide(
    shapes: dict[str, Shape], readings: dict[str, Reading], rules: dict[str, Rule], default: str
) -> dict[str, Route]:
    """Follows a leaf's rule if it has one, and else the policy named `default`."""
    routes, unsettled = {}, {}
    for path, shape in shapes.items():
        reading, rule = readings[path], rules.get(path)
        role: Any = reading.kind.name.lower().removeprefix("head_or_")
        if rule is None and reading.kind in POLICIES[default]:
            rule = reading.matrix
        elif rule is None and reading.kind is not Kind.HEAD_OR_HIDDEN:
            rule = AUX
        if rule is None:
            unsettled[path] = reading.kind
        elif isinstance(rule, Matrix) and 0 not in shape:
            matrix_axes(rule, path, len(shape))
            routes[path] = Route(rule, reading.kind is not Kind.EMBEDDING, role)
        else:
            routes[path] = Route(None, reading.kind not in (Kind.EMBEDDING, Kind.VECTOR), role)
    if unsettled:
        raise unsettled_error(unsettled, shapes)
    return routes


def _look_up(layout: ModelLayout, shapes: dict[str, Shape]) -> dict[str, Route]:
    routes = dict(layout.routes)
    for path in shapes:
        if path not in routes:
            raise ValueError(
                f"Leaf {path!r} is not a parameter of the model that mx.layout_of was given. "
                "Optimize that model's own nnx.state(model, nnx.Param)."
            )
    return {path: routes[path] for path in shapes}


def muon_leaves(leaves: Leaves, layout: Layout) -> dict[str, Matrix]:
    """The leaves that Muon updates."""
    return {path: r.matrix for path, r in resolve(leaves, layout).items() if r.matrix is not None}


def aux_leaves(leaves: Leaves, layout: Layout) -> dict[str, Any]:
    """The values of the auxiliary leaves."""
    routes = resolve(leaves, layout)
    return {path: value for path, value in leaves.values.items() if routes[path].matrix is None}


def decay_mask(layout: Layout) -> Callable[[PyTree], PyTree]:
    """The default weight-decay mask, for `optax.add_decayed_weights`.

    It holds every matrix, whichever way it is routed, the output head included. It leaves out
    embeddings, vectors, biases and norm scales.
    """
    check_layout(layout)

    def mask(params: PyTree) -> PyTree:
        leaves = flatten(params)
        return leaves.replace({path: r.decay for path, r in resolve(leaves, layout).items()})

    return mask
