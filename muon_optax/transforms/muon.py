"""The whole optimizer in one call."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike, DTypeLike

from muon_optax._common.paths import PyTree, flatten
from muon_optax.layout.routes import Layout, Route, shapes_of
from muon_optax.linalg.newton_schulz import NewtonSchulz
from muon_optax.transforms.adam import scale_by_adam
from muon_optax.transforms.clipping import clip_by_global_norm
from muon_optax.transforms.decay import add_decay
from muon_optax.transforms.learning_rate import descend
from muon_optax.transforms.muon_split import muon_split
from muon_optax.transforms.options import DEFAULT_NEWTON_SCHULZ
from muon_optax.transforms.rounding import rounded


def muon(
    learning_rate: optax.ScalarOrSchedule,
    layout: Layout = None,
    *,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    weight_decay_mask: Any = None,
    max_norm: ArrayLike | None = 1.0,
    momentum: ArrayLike = 0.95,
    nesterov: bool = True,
    newton_schulz: NewtonSchulz = DEFAULT_NEWTON_SCHULZ,
    scale: str = "match_rms_adamw",
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.95,
    eps: ArrayLike = 1e-8,
    adam_decay: str = "decoupled",
    aux_learning_rate: optax.ScalarOrSchedule | None = None,
    shardings: PyTree = None,
    bias_correction: bool = True,
    momentum_dtype: DTypeLike | None = None,
    normuon: bool = False,
    normuon_b2: ArrayLike = 0.95,
    cautious: bool = False,
    hyperball: bool = False,
    orthogonalize_fn: Callable[[jax.Array], jax.Array] | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Muon for hidden matrices, and Adam with clipping for the rest. By default it is

        optax.chain(
            mx.clip_by_global_norm(max_norm, layout),
            mx.muon_split(layout),
            mx.scale_by_adam(layout),
            optax.add_decayed_weights(weight_decay, mx.decay_mask(layout)),
            optax.scale_by_learning_rate(learning_rate),
        )

    computed in float32, with updates in the gradients' dtype. Arguments that are not listed here
    go to those pieces.

    Args:
        learning_rate: A number or a schedule. With the default scale, AdamW's rates suit.
        layout: Which leaf is which matrix; see `describe`.
        weight_decay: A number or a schedule. The learning rate multiplies it.
        weight_decay_mask: A tree of booleans, or a function of the weights that returns one. It
            replaces `decay_mask(layout)`, for Muon's leaves and Adam's alike.
        adam_decay: "decoupled" is AdamW; "l2" adds the decay to the auxiliary gradients before
            the moments. Muon's decay is always decoupled.
        aux_learning_rate: A number or a schedule for the auxiliary leaves, if not the same.
        cautious: Whether decoupled decay acts only where it agrees with the update.
        hyperball: Whether each Muon block keeps its Frobenius norm instead of decaying. Its
            learning rate is then the step's size relative to that norm.
    """
    if adam_decay not in ("decoupled", "l2"):
        raise ValueError(f"Unknown adam_decay {adam_decay!r}; choose 'decoupled' or 'l2'.")

    def coupled(route: Route) -> bool:
        return route.matrix is None and adam_decay == "l2"

    def decoupled(route: Route) -> bool:
        return adam_decay == "decoupled" if route.matrix is None else not hyperball

    aux_rate = learning_rate if aux_learning_rate is None else aux_learning_rate
    chain = optax.named_chain(
        ("clip", clip_by_global_norm(max_norm, layout, shardings=shardings)),
        ("l2", add_decay(weight_decay, weight_decay_mask, layout, coupled)),
        (
            "muon",
            muon_split(
                layout,
                momentum=momentum,
                nesterov=nesterov,
                newton_schulz=newton_schulz,
                scale=scale,
                shardings=shardings,
                momentum_dtype=momentum_dtype,
                normuon=normuon,
                normuon_b2=normuon_b2,
                orthogonalize_fn=orthogonalize_fn,
            ),
        ),
        ("adam", scale_by_adam(layout, b1=b1, b2=b2, eps=eps, bias_correction=bias_correction)),
        ("decay", add_decay(weight_decay, weight_decay_mask, layout, decoupled, cautious)),
        ("rate", descend(learning_rate, aux_rate, layout, hyperball, shardings)),
    )

    def update(updates: PyTree, state: Any, params: Any = None, **extra: Any) -> tuple[PyTree, Any]:
        shapes_of(flatten(updates))  # Refuses integer and complex leaves, which casting would hide.
        grads = jax.tree.map(lambda g: jnp.asarray(g, jnp.float32), updates)
        steps, state = chain.update(grads, state, params)
        steps = jax.tree.map(lambda u, g: rounded(u).astype(jnp.result_type(g)), steps, updates)
        return steps, dict(state)

    # The chain's own state is an OrderedDict, which `flax.serialization` cannot store.
    return optax.GradientTransformationExtraArgs(lambda params: dict(chain.init(params)), update)
