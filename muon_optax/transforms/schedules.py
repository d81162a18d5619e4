"""A learning-rate schedule, and hyperparameters that may be schedules."""

from collections.abc import Callable
from typing import Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from muon_optax._common.checks import Fraction, NonNegativeInt, check
from muon_optax.transforms.options import number
from muon_optax.transforms.state import Version


class ScheduleState(NamedTuple):
    """The step count. It is kept for constants too, so that a schedule can replace one."""

    count: jax.Array  # type: ignore[assignment]
    v1: Version = ()

    @classmethod
    def start(cls) -> Self:
        """The state before the first step."""
        return cls(jnp.zeros((), jnp.int32))


def wsd_schedule(
    peak: ArrayLike,
    steps: int,
    *,
    warmup_steps: int = 0,
    decay_steps: int | None = None,
    shape: Literal["linear", "sqrt"] = "linear",
    final_fraction: float = 0.0,
) -> optax.Schedule:
    """A linear warm-up, a stable phase at `peak`, and a decay as `1 - t` or `1 - sqrt(t)`.

        tx = mx.muon(mx.wsd_schedule(0.02, 10_000, warmup_steps=200, shape="sqrt"))

    No step is wasted: the warm-up starts one notch above zero, and the decay ends after the
    last step. For `1 - sqrt(t)` see Hägele et al., https://arxiv.org/abs/2405.18392.

    Args:
        peak: The highest rate.
        steps: The length of the run.
        warmup_steps: The steps before the peak.
        decay_steps: The steps over which the rate falls; by default all after the warm-up.
        shape: "linear", or "sqrt", which falls quickly at first and then slowly.
        final_fraction: The share of `peak` at which the decay ends.

    Raises:
        ValueError: If the warm-up and a given decay do not fit in `steps`.
    """
    top, steps = number("peak", peak), check("steps", steps, NonNegativeInt)
    warmup = check("warmup_steps", warmup_steps, NonNegativeInt)
    end = top * check("final_fraction", final_fraction, Fraction)
    remaining = max(steps - warmup, 0)
    decay = remaining if decay_steps is None else check("decay_steps", decay_steps, NonNegativeInt)
    if decay > remaining:
        raise ValueError(
            f"warmup_steps ({warmup}) and decay_steps ({decay}) must fit in steps ({steps})"
        )

    def root(count: ArrayLike) -> jax.Array:
        return top - (top - end) * jnp.sqrt(jnp.clip(count / max(decay, 1), 0, 1))

    falls = {"linear": optax.linear_schedule(top, end, decay), "sqrt": root}
    fall = falls[check("shape", shape, Literal["linear", "sqrt"])]
    rise = optax.linear_schedule(top / (warmup + 1), top, warmup)
    return optax.join_schedules([rise, fall], [steps - decay])


def advance(count: jax.Array) -> jax.Array:
    """The next step's count, which stays at the largest int32 once it is there."""
    return jnp.asarray(optax.safe_increment(count))


def as_schedule(name: str, value: optax.ScalarOrSchedule) -> Callable[[jax.Array], jax.Array]:
    """A constant or a schedule, as a float32 function of the step."""
    schedule = value if callable(value) else optax.constant_schedule(number(name, value))

    def at(count: jax.Array) -> jax.Array:
        with jax.numpy_dtype_promotion("standard"):  # Optax's schedules mix int32 and float.
            return jnp.asarray(schedule(count), jnp.float32)

    return at
