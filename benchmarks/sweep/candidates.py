"""Newer rules that did not win the sweep, for the default model's stacked kernels.

They follow the methods' descriptions, and were not checked against their authors' code.
"""

from typing import Any

import jax
import jax.numpy as jnp
import optax


def is_hidden(x: jax.Array) -> bool:
    return x.ndim == 3


def richer_momentum(beta: Any, slow_share: Any, power: Any) -> optax.GradientTransformation:
    """Nesterov momentum for a Muon that has none of its own.

    `slow_share` of it is a second momentum, of five times the horizon. With `power` 0.5 it is
    divided by Adam's second moment before it is orthogonalized.
    """

    def leaf(g: jax.Array, moments: jax.Array) -> tuple[jax.Array, jax.Array]:
        if not is_hidden(g):
            return g, moments
        fast = moments[0] + (1 - beta) * (g - moments[0])
        slow = moments[1] + (1 - beta) / 5 * (g - moments[1])
        square = 0.95 * moments[2] + 0.05 * g * g
        direction = (1 - beta) * g + beta * (fast + slow_share * (slow - fast))
        return direction / (square + 1e-20) ** power, jnp.stack([fast, slow, square])

    def init(params: Any) -> Any:
        return [jnp.zeros((3, *p.shape)) for p in jax.tree.leaves(params)]

    def update(grads: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        leaves, structure = jax.tree.flatten(grads)
        directions, moments = zip(*map(leaf, leaves, state), strict=True)
        return structure.unflatten(directions), list(moments)

    return optax.GradientTransformation(init, update)


def muown(tx: optax.GradientTransformation, rate: Any) -> optax.GradientTransformation:
    """`tx` turns each neuron, and Adam at `rate` learns its length."""
    adam = optax.adam(rate, b2=0.95)

    def lengths(params: Any) -> Any:
        return jax.tree.map(
            lambda p: jnp.linalg.norm(p, axis=1, keepdims=True) if is_hidden(p) else jnp.ones(()),
            params,
        )

    def join(directions: Any, gains: Any) -> Any:
        return jax.tree.map(
            lambda v, g, n: v * g / n if is_hidden(v) else v, directions, gains, lengths(directions)
        )

    def init(params: Any) -> Any:
        return (
            jax.tree.map(jnp.copy, params),
            lengths(params),
            tx.init(params),
            adam.init(lengths(params)),
        )

    def update(grads: Any, state: Any, params: Any) -> tuple[Any, Any]:
        directions, gains, inner, outer = state
        by_direction, by_gain = jax.vjp(join, directions, gains)[1](grads)
        turns, inner = tx.update(by_direction, inner, directions)
        growth, outer = adam.update(by_gain, outer)
        directions, gains = optax.tree.add(directions, turns), optax.tree.add(gains, growth)
        return optax.tree.sub(join(directions, gains), params), (directions, gains, inner, outer)

    return optax.GradientTransformation(init, update)
