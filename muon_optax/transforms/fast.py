"""The combination of options that reached a loss in the fewest steps in `benchmarks.sweep`."""

from typing import Any

import optax

from muon_optax._common.checks import PositiveInt, check
from muon_optax.layout.routes import Layout
from muon_optax.transforms.muon import muon
from muon_optax.transforms.schedules import wsd_schedule

_OPTIONS = {
    "hyperball": True,
    "normuon": True,
    "clip_all": True,
    "momentum": 0.8,
    "b2": 0.99,
    "weight_decay": 0.1,
}
# Each role's rate, as a multiple of the hidden matrices'.
_MULTIPLES = {"embedding": 4.0, "head": 0.125, "vector": 0.25}


def fast_muon(
    steps: int,
    layout: Layout = None,
    *,
    learning_rate: float | None = None,
    warmup_steps: int = 0,
    **options: Any,
) -> optax.GradientTransformationExtraArgs:
    """Muon with the options and the schedule that train from scratch in the fewest steps.

        tx = mx.fast_muon(steps=1000)

    It is `mx.muon` with Hyperball, NorMuon, clipping of all gradients and a momentum of 0.8. The
    rates fall linearly to zero. That of embeddings is 4 times `learning_rate`, the head's an
    eighth of it, and the vectors' a quarter.

    The numbers were tuned on short runs of small language models. They are far too large for
    fine-tuning. Hyperball keeps each matrix at its first norm, so the model needs norm layers.

    Args:
        steps: The length of the run. Later updates are zero.
        layout: As for `muon`.
        learning_rate: The peak share of its norm by which a matrix moves in a step. The default
            is `0.3 / steps ** (1 / 3)`. Tune this first.
        warmup_steps: The steps before the peak.
        **options: Any other arguments of `muon`, which take precedence. A number for one of its
            other learning rates is that rate's peak.

    Returns:
        An Optax transformation, whose `update` needs the weights.
    """
    steps = check("steps", steps, PositiveInt)
    if callable(learning_rate):
        raise TypeError("fast_muon makes its own schedule: give its peak as learning_rate.")
    peak = 0.3 / steps ** (1 / 3) if learning_rate is None else learning_rate

    def scheduled(rate: Any) -> optax.Schedule:
        return rate if callable(rate) else wsd_schedule(rate, steps, warmup_steps=warmup_steps)

    main, aux = scheduled(peak), options.pop("aux_learning_rate", None)
    for role, multiple in _MULTIPLES.items():
        name = f"{role}_learning_rate"
        given = (options.get(name), aux, multiple * peak)
        options[name] = scheduled(next(rate for rate in given if rate is not None))
    # A hidden matrix that the layout gives to Adam cannot take Hyperball's rate.
    options["aux_learning_rate"] = scheduled(_MULTIPLES["head"] * peak if aux is None else aux)
    return muon(main, layout, **_OPTIONS | options)
