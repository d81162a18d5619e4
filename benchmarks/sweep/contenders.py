"""The optimizers that the sweep compares, as functions of their settings."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

import muon_optax as mx
from benchmarks.sweep import candidates
from muon_optax.linalg.newton_schulz import schedule
from muon_optax.models import Transformer


class Settings(NamedTuple):
    """An optimizer and its schedule.

    Each combination of switches is compiled once, for all `numbers`.
    `warmup`, `decay` and `average` are shares of the run. The rate falls as `1 - t**power`.
    """

    optimizer: str
    rate: float = 0.01
    embedding_rate: float = 0.01
    head_rate: float = 0.01
    vector_rate: float = 0.01
    momentum: float = 0.95
    b1: float = 0.9
    b2: float = 0.95
    weight_decay: float = 0.1
    warmup: float = 0.05
    decay: float = 0.5
    power: float = 1.0
    final_fraction: float = 0.0
    average: float = 0.0
    clip_all: bool = False
    hyperball: bool = False
    normuon: bool = False
    per_head: bool = False
    lookahead: float = 0.0
    # The rules of candidates.py.
    richer_momentum: bool = False
    slow_share: float = 0.0
    square_power: float = 0.0
    muown: bool = False
    gain_rate: float = 0.0

    def numbers(self) -> dict[str, float]:
        """The arguments of the compiled step. Two floats add a piece, and so count as switches."""
        floats = {k: v for k, v in self._asdict().items() if not isinstance(v, str | bool)}
        return {k: v for k, v in floats.items() if k not in ("lookahead", "average")}

    def changed(self) -> dict[str, Any]:
        return {k: v for k, v in self._asdict().items() if v != self._field_defaults.get(k)}


def fast(steps: int) -> Settings:
    """`mx.fast_muon(steps)`, in the form that needs no compilation for each length."""
    rates = (round(multiple * steps**-0.5, 5) for multiple in (1, 2.8, 0.09, 0.18))
    settings = Settings("ours", *rates, momentum=0.8, b2=0.99, warmup=0.0, decay=1.0)
    return settings._replace(clip_all=True, hyperball=True, normuon=True, lookahead=0.3)


def build(model: Transformer, s: Settings, now: Any, steps: Any) -> optax.GradientTransformation:
    """The optimizer of one step, at which the schedule stands at `now` times its peak."""
    tx = OPTIMIZERS[s.optimizer](model, s, now)
    if s.lookahead:
        tx = optax.chain(tx, mx.ema_nesterov(s.lookahead * now, steps))
    if s.average:
        last = jnp.maximum(jnp.round(s.average * steps), 1)
        tx = optax.chain(tx, mx.average_weights(steps, last))
    return tx


def _rates(s: Settings, now: Any, hidden: Any) -> optax.GradientTransformation:
    by_module = {"embed": s.embedding_rate, "lm_head": s.head_rate}

    def scale(path: Any, u: jax.Array) -> jax.Array:
        rate = by_module.get(path[0].key, s.vector_rate) * now
        return u * (hidden if candidates.is_hidden(u) else rate)

    return optax.stateless(lambda updates, _: jax.tree.map_with_path(scale, updates))


def adamw(model: Transformer, s: Settings, now: Any) -> optax.GradientTransformation:
    mask = mx.decay_mask(mx.layout_of(model))
    return optax.chain(
        optax.clip_by_global_norm(1.0),
        optax.adamw(1.0, s.b1, s.b2, weight_decay=s.weight_decay, mask=mask),
        _rates(s, now, s.rate * now),
    )


def ours(model: Transformer, s: Settings, now: Any) -> optax.GradientTransformation:
    c, rules = model.config, {}
    if s.per_head:
        split = mx.Split.qkv(c.heads, c.head_features, c.kv_groups, interleaved=True, per_head=True)
        rules = {"*/qkv/kernel": mx.Matrix(split=split)}
    muon = mx.muon(
        s.rate * now,
        mx.layout_of(model, rules),
        aux_learning_rate=1.0,
        weight_decay=s.weight_decay,
        momentum=0.0 if s.richer_momentum else s.momentum,
        max_norm=None if s.richer_momentum else 1.0,
        b1=s.b1,
        b2=s.b2,
        clip_all=s.clip_all,
        hyperball=s.hyperball,
        normuon=s.normuon,
    )
    tx = optax.chain(muon, _rates(s, now, 1.0))
    if s.richer_momentum:
        momentum = candidates.richer_momentum(s.momentum, s.slow_share, s.square_power)
        tx = optax.chain(optax.clip_by_global_norm(1.0), momentum, tx)
    return candidates.muown(tx, s.gain_rate * now) if s.muown else tx


def optax_tuned(
    model: Transformer, s: Settings, now: Any, **options: Any
) -> optax.GradientTransformation:
    """Optax's Muon on the hidden matrices, with a global clip and every number free."""
    axes = optax.contrib.MuonDimensionNumbers(-2, -1)
    muon = optax.contrib.muon(
        1.0,
        beta=s.momentum,
        adam_b1=s.b1,
        adam_b2=s.b2,
        consistent_rms=0.2,
        muon_weight_dimension_numbers=lambda params: jax.tree.map(
            lambda x: axes if candidates.is_hidden(x) else None, params
        ),
        **options,
    )
    # Its own decay has no mask for Adam's leaves. Its updates are negated already.
    mask = mx.decay_mask(mx.layout_of(model))
    decay = optax.add_decayed_weights(-s.weight_decay, mask)
    return optax.chain(optax.clip_by_global_norm(1.0), muon, decay, _rates(s, now, s.rate * now))


def optax_defaults(model: Transformer, s: Settings, now: Any) -> optax.GradientTransformation:
    """With only a rate, and its own routes as they would be if the layers were not stacked."""

    def axes(path: Any, x: jax.Array) -> Any:
        is_matrix = x.ndim == (3 if path[0].key == "blocks" else 2)
        return optax.contrib.MuonDimensionNumbers(-2, -1) if is_matrix else None

    routes = functools.partial(jax.tree.map_with_path, axes)
    return optax.contrib.muon(s.rate * now, muon_weight_dimension_numbers=routes)


OPTIMIZERS = {
    "adamw": adamw,
    "ours": ours,
    "optax": optax_tuned,
    "optax_polar": functools.partial(optax_tuned, ns_coeffs=schedule(mx.NewtonSchulz()).triples),
    "optax_defaults": optax_defaults,
}
