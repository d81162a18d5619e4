"""The schedule and the Optax chain that a config asks for."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import optax

import muon_optax as mx
from muon_optax._common.errors import TrainError
from muon_optax.models import Transformer
from muon_optax.train.config.optimizer import OptimizerConfig, SplitConfig
from muon_optax.train.config.tables import Config


def make_schedule(config: Config, peak: float | None = None) -> optax.Schedule:
    """The learning rate by step, rising to `peak`, which by default is the optimizer's."""
    schedule, steps = config.schedule, config.steps
    peak = peak or config.optimizer.peak_rate
    warmup = steps // 20 if schedule.warmup_steps is None else schedule.warmup_steps
    remaining = max(steps - warmup, 0)
    decay = schedule.decay_steps
    if decay is None:
        decay = min(remaining, steps // 2) if schedule.kind == "wsd" else remaining
    if decay > remaining:
        raise TrainError(
            f"schedule.warmup_steps ({warmup}) and decay_steps ({decay}) "
            f"must fit in steps ({steps})"
        )
    # The warm-up starts one notch above zero, so that the first step is not wasted.
    rise = optax.linear_schedule(peak / (warmup + 1), peak, warmup)
    if schedule.kind == "wsd":
        fall = optax.linear_schedule(peak, peak * schedule.final_fraction, decay)
    else:
        fall = optax.cosine_decay_schedule(peak, max(decay, 1), schedule.final_fraction)
    return optax.join_schedules([rise, fall], [steps - decay])


def make_layout(config: OptimizerConfig, model: Transformer) -> Any:
    """The model's own layout, with `config.layout` taking precedence."""
    if config.name == "adamw":
        return mx.AUX
    return _muon_layout(config, model)


def make_optimizer(
    config: Config, model: Transformer, shardings: Any
) -> optax.GradientTransformation:
    """`mx.muon` inside the wrappers that are switched on, in the order that they need."""
    c = config.optimizer
    tx = mx.muon(
        make_schedule(config),
        make_layout(c, model),
        aux_learning_rate=c.aux_learning_rate and make_schedule(config, c.aux_learning_rate),
        weight_decay=c.weight_decay,
        max_norm=c.max_norm,
        momentum=c.momentum,
        nesterov=c.nesterov,
        momentum_dtype=jnp.dtype(c.momentum_dtype),
        newton_schulz=mx.NewtonSchulz(
            c.newton_schulz.coefficients, c.newton_schulz.steps, jnp.dtype(c.newton_schulz.dtype)
        ),
        scale=c.scale,
        b1=c.b1,
        b2=c.b2,
        eps=c.eps,
        adam_decay=c.adam_decay,
        normuon=c.normuon,
        cautious=c.cautious,
        hyperball=c.hyperball,
        shardings=shardings,
    )
    if c.name == "adamw" and c.aux_learning_rate:
        tx = _matrices_scaled(tx, _muon_layout(c, model), c.peak_rate / c.aux_learning_rate)
    if c.qk_clip is not None:
        tx = optax.chain(tx, mx.qk_clip(model.qk_heads(), **dataclasses.asdict(c.qk_clip)))
    if c.master_weights:
        tx = mx.with_master_weights(tx)
    if c.skip_bad_steps:
        tx = mx.skip_bad_steps(tx, max_grad_norm=c.max_grad_norm or math.inf)
    return tx


def _muon_layout(config: OptimizerConfig, model: Transformer) -> Any:
    return mx.layout_of(model, {pattern: _rule(rule) for pattern, rule in config.layout.items()})


def _matrices_scaled(
    tx: optax.GradientTransformationExtraArgs, layout: Any, factor: float
) -> optax.GradientTransformationExtraArgs:
    """Gives the leaves that Muon would train `factor` times the rate, in the same state.

    To `mx.muon`, every leaf of an AdamW run is auxiliary. Its update is linear in the rate.
    """

    def update(grads: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        updates, state = tx.update(grads, state, params, **extra)
        # Adam keeps moments for the auxiliary leaves alone.
        moments = jax.eval_shape(mx.scale_by_adam(layout).init, grads).mu
        aux = {path for path, _ in jax.tree.leaves_with_path(moments)}
        return jax.tree.map_with_path(lambda p, u: u if p in aux else factor * u, updates), state

    return optax.GradientTransformationExtraArgs(tx.init, update)


def _rule(rule: str | SplitConfig) -> Any:
    if isinstance(rule, SplitConfig):
        return mx.Matrix(split=mx.Split(**dataclasses.asdict(rule)))
    return mx.AUX if rule == "aux" else mx.Matrix()
