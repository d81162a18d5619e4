"""QK-clip (Kimi K2): rescales Q and K where attention logits grow too large."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from muon_optax._common.checks import Fraction, PositiveFloat
from muon_optax._common.paths import PyTree, flatten
from muon_optax.layout.axes import Shape, bias_of, stores_outputs_first
from muon_optax.layout.heads import Heads, Projection
from muon_optax.layout.routes import matching
from muon_optax.layout.rules import whole_number
from muon_optax.transforms.chain import unfused
from muon_optax.transforms.options import need_params, number
from muon_optax.transforms.state import Version


class QKClipState(NamedTuple):
    """The step count, and the largest logit of the last step."""

    count: jax.Array  # type: ignore[assignment]
    max_logit: jax.Array
    v1: Version = ()


def qk_clip(
    heads: Mapping[str, Heads],
    *,
    threshold: ArrayLike = 100.0,
    alpha: ArrayLike = 0.5,
    warmup_steps: ArrayLike = 0,
    every: ArrayLike = 1,
) -> optax.GradientTransformationExtraArgs:
    """Shrinks the heads whose largest logit S exceeds τ. It goes after the learning rate.

        γ = τ / max(S, τ);  Wq *= γ**alpha;  Wk *= γ**(1 - alpha)

    Query heads that share a key head share one γ. `update` needs `max_logits=`, which maps each
    name in `heads` to a `[*stack axes, heads]` array: the largest pre-softmax logit over the
    global batch, masked positions left out. It has no effect on attention that normalizes Q and K.

    Args:
        heads: For each attention layer or scanned stack, a name and where its Q and K are.
        threshold: τ.
        alpha: The queries' share of γ, from 0 to 1. MLA always shares evenly.
        warmup_steps: How many steps pass before the first clip.
        every: The steps from one clip to the next.
    """
    layers = heads.values() if isinstance(heads, Mapping) else ()
    if not layers or not all(isinstance(layer, Heads) for layer in layers):
        raise TypeError(f"qk_clip takes a dict from names to mx.Heads, got {heads!r}.")
    tau = number("threshold", threshold, PositiveFloat)
    share = number("alpha", alpha, Fraction)
    start, period = _steps("warmup_steps", warmup_steps, 0), _steps("every", every, 1)

    def init(params: PyTree) -> QKClipState:
        if paths := list(flatten(params).values):
            _kernels(heads, paths)
        return QKClipState(jnp.zeros((), jnp.int32), jnp.zeros((), jnp.float32))

    def update(
        updates: PyTree, state: QKClipState, params: Any = None, *, max_logits: Any = None, **_: Any
    ) -> tuple[PyTree, QKClipState]:
        need_params(params, "qk_clip")
        leaves, weights = flatten(updates), flatten(params)
        shapes = {path: jnp.shape(u) for path, u in leaves.values.items()}
        logits = _statistics(heads, max_logits)
        active = (state.count >= start) & ((state.count - start) % period == 0)
        changes = {}
        for kernel, (name, projection) in _kernels(heads, list(shapes)).items():
            table = jnp.where(active, _shares(logits[name], heads[name].groups, tau, share), 1)
            factors = _factors(table, projection, kernel, shapes, heads[name].outputs_first)
            for path, weight in weights.pick(factors, "params").items():
                f, u, p = factors[path], leaves.values[path], jnp.asarray(weight, jnp.float32)
                # f·(p + u) − p, in the form that leaves u exact where f is 1.
                step = unfused(f * u.astype(jnp.float32)) + unfused((f - 1) * p)
                changes[path] = step.astype(u.dtype)
        largest = jnp.stack([s.max() for s in logits.values()]).max()
        count = jnp.asarray(optax.safe_increment(state.count))
        return leaves.replace(changes), QKClipState(count, largest)

    return optax.GradientTransformationExtraArgs(init, update)


def _steps(name: str, value: ArrayLike, minimum: int) -> Any:
    if isinstance(value, jax.Array):
        return value.astype(jnp.int32)
    return whole_number(name, value, minimum)


def _kernels(heads: Mapping[str, Heads], paths: list[str]) -> dict[str, tuple[str, Projection]]:
    """The layer and projection that each clipped kernel belongs to."""
    kernels: dict[str, tuple[str, Projection]] = {}
    for name, layer in heads.items():
        for projection in layer.projections:
            found = matching(projection.pattern, paths)
            if len(found) > 1:
                raise ValueError(
                    f"qk_clip: {projection.pattern!r} must match one kernel, but matches {found}. "
                    "Give each unscanned layer its own name; biases are found without a pattern."
                )
            if found[0] in kernels:
                raise ValueError(
                    f"qk_clip: {found[0]!r} is named twice. For a fused kernel use mx.Heads.fused."
                )
            kernels[found[0]] = name, projection
    return kernels


def _statistics(heads: Mapping[str, Heads], max_logits: Any) -> dict[str, jax.Array]:
    given = sorted(max_logits) if isinstance(max_logits, Mapping) else max_logits
    if not isinstance(max_logits, Mapping) or given != sorted(heads):
        raise ValueError(
            f"qk_clip needs tx.update(..., max_logits=) with the names {sorted(heads)}, got "
            f"{given}. Linen's TrainState.apply_gradients does not forward it: call tx.update. "
            "Nor do Optax's wrappers around MultiSteps: give them "
            "optax.GradientTransformationExtraArgs(multi_steps.init, multi_steps.update)."
        )
    logits = {}
    for name, layer in heads.items():
        s = jnp.asarray(max_logits[name], jnp.float32)
        if s.shape[-1:] != (layer.heads,):
            raise ValueError(
                f"max_logits[{name!r}] has shape {s.shape}, not [*stack axes, {layer.heads}]."
            )
        sharding = jax.typeof(s).sharding
        if sharding.mesh.explicit_axes:
            s = jax.sharding.reshard(s, sharding.update(spec=PartitionSpec()))
        logits[name] = s
    return logits


def _shares(logits: jax.Array, groups: int, tau: Any, alpha: Any) -> jax.Array:
    """`[*stack axes, groups, shares]`: each `Share` of each group's γ."""
    largest = logits.reshape(*logits.shape[:-1], groups, -1).max(-1)
    gamma = jnp.where(largest <= tau, 1, tau / largest)
    gamma = jnp.where(largest == jnp.inf, jnp.nan, gamma)  # γ = 0 would erase the head in silence.
    return jnp.stack([gamma**power for power in (alpha, 1 - alpha, 0.5, 1.0, 0.0)], axis=-1)


def _factors(
    table: jax.Array,
    projection: Projection,
    kernel: str,
    shapes: dict[str, Shape],
    outputs_first: bool | None,
) -> dict[str, jax.Array]:
    """The factors of a kernel and of its bias, broadcastable against them."""
    if outputs_first is None:
        outputs_first = stores_outputs_first(kernel, shapes)
    shape, stack = shapes[kernel], table.shape[:-2]
    outputs = shape[len(stack) : -1] if outputs_first else shape[len(stack) + 1 :]
    widths, groups, shares = np.array(projection.pieces).T
    if shape[: len(stack)] != stack or math.prod(outputs) != widths.sum():
        raise ValueError(
            f"qk_clip: leaf {kernel!r} of shape {shape} does not hold {widths.sum()} outputs under "
            f"the stack axes {stack} of its max_logits. Check its mx.Heads, kv_heads included; a "
            "scanned stack needs [layers, heads] logits."
        )
    per_output = jnp.repeat(table[..., groups, shares], widths, axis=-1)
    per_output = per_output.reshape(*stack, *outputs)
    factors = {kernel: jnp.expand_dims(per_output, -1 if outputs_first else len(stack))}
    if bias := bias_of(kernel, shapes):
        factors[bias] = per_output.reshape(shapes[bias])
    return factors
