"""Muon's own step: momentum, orthogonalization block by block, and scale."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike, DTypeLike

from muon_optax._common.paths import PyTree, flatten
from muon_optax.distributed.buckets import Method
from muon_optax.distributed.placement import Arrays, Placement, place, put
from muon_optax.distributed.waves import orthogonalize_leaves
from muon_optax.layout.routes import Layout, check_layout, muon_leaves
from muon_optax.layout.scales import scale_rule
from muon_optax.linalg.newton_schulz import NewtonSchulz
from muon_optax.transforms.normuon import normalize_neurons
from muon_optax.transforms.options import DEFAULT_NEWTON_SCHULZ, beta, check_newton_schulz
from muon_optax.transforms.rounding import rounded
from muon_optax.transforms.state import Version, zeros_like


class MuonState(NamedTuple):
    """The momentum of Muon's leaves; and, for NorMuon, a list of their neurons' moments."""

    momentum: PyTree
    neuron_moments: PyTree
    v1: Version = ()


def muon_split(
    layout: Layout,
    *,
    momentum: ArrayLike = 0.95,
    nesterov: bool = True,
    newton_schulz: NewtonSchulz = DEFAULT_NEWTON_SCHULZ,
    scale: str = "match_rms_adamw",
    shardings: PyTree = None,
    momentum_dtype: DTypeLike | None = None,
    normuon: bool = False,
    normuon_b2: ArrayLike = 0.95,
    orthogonalize_fn: Callable[[jax.Array], jax.Array] | None = None,
) -> optax.GradientTransformation:
    """Muon (Jordan et al., 2024) on each block of the layout's matrices; other leaves pass through.

        m = momentum * m + g
        update = scale(fan_in, fan_out) * orthogonalize(g + momentum * m if nesterov else m)

    Args:
        layout: The same layout as every other piece gets.
        momentum: The momentum's decay rate.
        nesterov: Whether to look ahead.
        newton_schulz: The iteration.
        scale: "match_rms_adamw", "neobert", "muon_reference", "spectral" or "none".
        shardings: A tree of `NamedSharding` like the weights. With Auto mesh axes it lets each
            block be orthogonalized on one device only. Inside `shard_map` it says which leaves
            are shards. Explicit axes need none.
        momentum_dtype: float32, the default, or bfloat16.
        normuon: Whether to even out the output neurons of each block.
        normuon_b2: The decay rate of NorMuon's moments.
        orthogonalize_fn: Replaces Newton-Schulz. It gets one float32 block with rows ≤ columns,
            not normalized, and with its rows and columns in any order.
    """
    check_layout(layout)
    check_newton_schulz(newton_schulz)
    if not (orthogonalize_fn is None or callable(orthogonalize_fn)):
        raise TypeError(f"orthogonalize_fn must be a function, got {orthogonalize_fn!r}.")
    rule, method = scale_rule(scale), Method(newton_schulz, orthogonalize_fn)
    decay, neuron_decay = beta("momentum", momentum), beta("normuon_b2", normuon_b2)
    dtype = _momentum_dtype(momentum_dtype)

    def init(params: PyTree) -> MuonState:
        leaves = flatten(params)
        matrices = muon_leaves(leaves, layout)
        placement = place(leaves.values, matrices, shardings)
        zeros = {path: zeros_like(leaves.values[path], dtype) for path in matrices}
        zeros = put(zeros, shardings)
        pairs = zip(zeros.values(), placement.blocks, strict=True) if normuon else ()
        moments = [z.sum(blocks.in_axes, jnp.float32, keepdims=True) for z, blocks in pairs]
        if normuon and not leaves.values:
            # `optax.tree.map_params` probes with an empty tree; one leaf stands for any list.
            return MuonState(params, jnp.zeros(()))
        return MuonState(leaves.only(zeros), moments)

    def update(updates: PyTree, state: MuonState, params: Any = None) -> tuple[PyTree, MuonState]:
        leaves, old = flatten(updates), flatten(state.momentum)
        matrices = muon_leaves(leaves, layout)
        if not matrices:
            return updates, state
        directions, new = {}, {}
        for path, m in old.pick(matrices, "Muon's state").items():
            g = jnp.asarray(leaves.values[path], jnp.float32)
            m = rounded(decay * m.astype(jnp.float32)) + g
            directions[path], new[path] = g + rounded(decay * m) if nesterov else m, m.astype(dtype)
        placement = place(directions, matrices, shardings)
        if len(state.neuron_moments) != (len(matrices) if normuon else 0):
            raise ValueError(
                f"Muon's state was not made with normuon={normuon} and this layout. "
                "Make it with this optimizer's init."
            )
        steps, moments = _steps(
            list(directions.values()), state.neuron_moments, neuron_decay, placement, method, rule
        )
        cast = {p: x.astype(leaves.values[p].dtype) for p, x in zip(matrices, steps, strict=True)}
        return leaves.replace(cast), MuonState(old.replace(new), moments)

    return optax.GradientTransformation(init, update)


@functools.partial(jax.jit, static_argnums=(3, 4, 5))
def _steps(
    directions: Arrays,
    moments: Arrays,
    neuron_decay: jax.Array,
    placement: Placement,
    method: Method,
    rule: Callable[[int, int], float],
) -> list[Arrays]:
    def on_shards(steps: Arrays, moments: Arrays, decay: jax.Array) -> list[Arrays]:
        steps, moments = list(steps), list(moments)
        for i, blocks in enumerate(placement.blocks):
            if moments:
                steps[i], moments[i] = normalize_neurons(steps[i], moments[i], blocks, decay)
            steps[i] *= blocks.by_output([rule(blocks.fan_in, n) for n in blocks.fan_outs])
        return [steps, moments]

    steps = orthogonalize_leaves(directions, placement, method)
    return placement.run(on_shards, steps, moments, neuron_decay, like=[steps, moments])


def _momentum_dtype(given: DTypeLike | None) -> jnp.dtype:
    # `inject_hyperparams` takes `jnp.bfloat16` for a schedule, and passes `jnp.bfloat16(step)`.
    dtype = given.dtype if isinstance(given, jax.Array) else "float32" if given is None else given
    if not any(allowed == dtype for allowed in (jnp.dtype("float32"), jnp.dtype("bfloat16"))):
        raise ValueError(f"momentum_dtype must be float32 or bfloat16, got {dtype!r}.")
    return jnp.dtype(dtype)
