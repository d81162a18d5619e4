"""The combination of options that reached a loss in the fewest steps in `benchmarks.sweep`."""

from typing import Any

import optax

from muon_optax._common.checks import PositiveInt, check
from muon_optax.layout.routes import Layout
from muon_optax.transforms.lookahead import ema_nesterov
from muon_optax.transforms.muon import muon
from muon_optax.transforms.options import Beta
from muon_optax.transforms.schedules import wsd_schedule

_OPTIONS: dict[str, Any] = {
    "hyperball": True,
    "normuon": True,
    "clip_all": True,
    "momentum": 0.8,
    "b2": 0.99,
    "weight_decay": 0.1,
}
# Each role's rate, as a multiple of the hidden matrices'.
_MULTIPLES = {"embedding": 2.8, "head": 0.09, "vector": 0.18}


def fast_muon(
    steps: int,
    layout: Layout = None,
    *,
    learning_rate: float | None = None,
    warmup_steps: int = 0,
    lookahead: float = 0.3,
    **options: Any,
) -> optax.GradientTransformationExtraArgs:
    """Muon with the options and the schedule that train from scratch in the fewest steps.

        tx = mx.fast_muon(steps=1000)

    It is `mx.muon` with Hyperball, NorMuon, clipping of all gradients, `momentum=0.8`, `b2=0.99`
    and `weight_decay=0.1`, followed by `ema_nesterov`. The rates fall linearly to zero. That of
    embeddings is 2.8 times `learning_rate`, the head's 0.09 times, and the vectors' 0.18 times.

    The numbers were tuned on short runs of small language models. They are far too large for
    fine-tuning. Hyperball keeps each matrix at its first norm, so the model needs norm layers.

    `optax.inject_hyperparams` cannot pass `**options` on. Give it a function of the numbers to
    inject: `lambda learning_rate: mx.fast_muon(1000, learning_rate=learning_rate)`.

    Args:
        steps: The length of the run. Later updates are zero.
        layout: As for `muon`.
        learning_rate: The peak share of its norm by which a matrix moves in a step. The default
            is `1 / sqrt(steps)`, with which steps in random directions add up to the same angle
            in a run of any length. Tune this first.
        warmup_steps: The steps before the peak.
        lookahead: The peak for `ema_nesterov`. Zero leaves it out, and saves its state.
        **options: Any other arguments of `muon`, which take precedence. A number for one of its
            other learning rates is that rate's peak.

    Returns:
        An Optax transformation, whose `update` needs the weights.
    """
    steps = check("steps", steps, PositiveInt)
    if callable(learning_rate):
        raise TypeError("fast_muon makes its own schedule: give its peak as learning_rate.")
    peak = steps**-0.5 if learning_rate is None else learning_rate

    def scheduled(rate: Any) -> optax.Schedule:
        return rate if callable(rate) else wsd_schedule(rate, steps, warmup_steps=warmup_steps)

    main, aux = scheduled(peak), options.pop("aux_learning_rate", None)
    for role, multiple in _MULTIPLES.items():
        name = f"{role}_learning_rate"
        given = (options.get(name), aux, multiple * peak)
        options[name] = scheduled(next(rate for rate in given if rate is not None))
    # A hidden matrix that the layout gives to Adam cannot take Hyperball's rate.
    options["aux_learning_rate"] = scheduled(_MULTIPLES["head"] * peak if aux is None else aux)
    tx = muon(main, layout, **_OPTIONS | options)
    if check("lookahead", lookahead, Beta):
        tx = optax.chain(tx, ema_nesterov(scheduled(lookahead), steps))
    return tx
