"""The one mechanism behind every argument, field and config key."""

import dataclasses
import math
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Literal

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from muon_optax._common.checks import (
    Fraction,
    PositiveFloat,
    PositiveInt,
    Range,
    check,
    check_fields,
    parse,
)
from muon_optax._common.errors import DataError, TrainError


@dataclasses.dataclass(frozen=True)
class Inner:
    size: PositiveInt = 8
    kind: Literal["mean", "last"] = "mean"

    def __post_init__(self):
        check_fields(self)


@dataclasses.dataclass(frozen=True)
class Outer:
    name: str
    inner: Inner | None = None
    rates: tuple[PositiveFloat, ...] = ()


@pytest.mark.parametrize(
    ("value", "hint", "plain"),
    [
        (np.int64(3), PositiveInt, 3),
        (np.uint8(3), PositiveInt | None, 3),
        (jnp.int32(3), PositiveInt, 3),
        (np.float32(0.5), Fraction, 0.5),
        (1, Fraction, 1.0),
        (np.True_, bool, True),
        (np.str_("last"), Literal["mean", "last"], "last"),
        (Path("a/b"), str, "a/b"),
        (np.arange(2), tuple[int, ...], (0, 1)),
        (math.inf, Annotated[float, Range(above=0, infinite=True)], math.inf),
        (len, Callable[[str], int] | None, len),
    ],
)
def test_values_take_their_plain_form(value, hint, plain):
    result = check("x", value, hint)
    assert (result, type(result)) == (plain, type(plain))


@pytest.mark.parametrize(
    ("value", "hint", "error", "message"),
    [
        (0, PositiveInt, ValueError, "x must be an integer of at least 1, not 0"),
        (True, PositiveInt, TypeError, "not True"),
        (2.0, PositiveInt, TypeError, "not 2.0"),
        (math.nan, Fraction, ValueError, "of at least 0 and at most 1, not nan"),
        (math.inf, PositiveFloat, ValueError, "finite"),
        (10**400, float, ValueError, "finite"),
        ("ab", tuple[str, ...], TypeError, "a list"),
        ([1, -1], tuple[PositiveInt, ...], ValueError, r"x\.1 must"),
        ("meen", Literal["mean", "last"], ValueError, 'did you mean "mean"'),
        ("no", bool, TypeError, "True or False"),
        ({}, Inner | None, TypeError, "Inner or None"),
    ],
)
def test_errors_name_the_value(value, hint, error, message):
    with pytest.raises(error, match=message):
        check("x", value, hint)
    with pytest.raises(DataError, match=message):
        check("x", value, hint, DataError)


def test_a_tracer_is_no_integer():
    with pytest.raises(TypeError, match="x must be an integer"):
        jax.eval_shape(lambda x: check("x", x, int), 1)


@given(st.integers(-5, 5), st.integers(-5, 5), st.integers(-8, 8))
def test_a_range_is_pythons(start, stop, value):
    assert Range(least=start, below=stop).holds(value) == (value in range(start, stop))


def test_tables_become_dataclasses():
    assert parse(Outer, {"name": "a", "inner": True, "rates": [1]}) == Outer("a", Inner(), (1.0,))
    assert parse(Outer, {"name": "a", "inner": False}).inner is None
    assert type(Inner(np.int32(2)).size) is int


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({}, "name is missing"),
        ({"name": "a", "size": 1}, "unknown key size; did you mean inner.size"),
        ({"name": "a", "inner": {"size": 0}}, "inner.size must be an integer of at least 1, not 0"),
        ({"name": True}, "name must be a string, not true"),
    ],
)
def test_a_bad_table_names_the_key(table, message):
    with pytest.raises(TrainError, match=message):
        parse(Outer, table)
