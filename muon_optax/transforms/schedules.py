"""Hyperparameters that may be schedules."""

from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import optax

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
