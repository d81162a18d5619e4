"""Chooses, from a block's shape and a backend's costs, the quickest accurate way to iterate.

A step multiplies X by a polynomial in A = XXᵀ. Several steps in a row can be taken on the small
matrix A alone, and applied to X once: a *run*. That trades two products with X for three small
ones, so it pays on a wide block. Rounding errors grow along a run, which bounds its length.
"""

import dataclasses
import itertools
import math
from typing import Self

import jax.numpy as jnp

from muon_optax.backends.backend import Backend
from muon_optax.backends.products import tile_count
from muon_optax.linalg.coefficients import Triple, damped
from muon_optax.linalg.newton_schulz import NewtonSchulz, schedule

Run = tuple[Triple, ...]
FLOAT32 = jnp.dtype(jnp.float32)

# The most that a run with float32 small products may gain; see `Backend.half_gain`.
_GAIN = 45.0
_GAIN_WITH_SPARE_PRECISION = 1000.0  # bfloat16 was allowed, and every product is float32.
_LONGEST_HALF_RUN = 3  # Late steps gain little, but their errors stay in the result.


def run_shape(run: Run) -> tuple[bool, ...]:
    """For each step, whether it needs A²."""
    return tuple(c != 0 for _, _, c in run)


@dataclasses.dataclass(frozen=True)
class IterationPlan:
    """How to iterate on blocks of one shape.

    Attributes:
        backend: Whose products to use.
        dtype: The inputs of the products with X, and of all products of a lone step.
        run_dtype: The inputs of the small products in a run of several steps.
        runs: The steps, grouped.
        tiles: Into how many rows of tiles a symmetric product is cut.
        safety: The multiple of its Frobenius norm that a block is divided by.
        eps: Added to that.
        narrow: Whether a step is A(AX) rather than A²X, for a device with a small part of X.
    """

    backend: Backend
    dtype: jnp.dtype
    run_dtype: jnp.dtype
    runs: tuple[Run, ...]
    tiles: int
    safety: float
    eps: float
    narrow: bool = False

    def stepwise(self) -> Self:
        """The same polynomials, one at a time."""
        runs = tuple((triple,) for run in self.runs for triple in run)
        return dataclasses.replace(self, runs=runs)

    def narrowed(self) -> Self:
        """The same polynomials, with no product of small matrices."""
        return dataclasses.replace(self.stepwise(), narrow=True)

    def mirrors(self, shape: tuple[bool, ...]) -> bool:
        """Whether half of the product of a run's polynomials may stand for the whole.

        Three quintics in half precision commute too poorly: on real gradients, mirroring their
        product gives spectral norms of 1.27. In float32, mirroring five makes the error six times
        as large.
        """
        return sum(shape) < (4 if self.run_dtype == FLOAT32 else 3)

    def cost(self, rows: int, columns: int) -> float:
        """The time that it takes on `rows` by `columns`, in the backend's quickest FLOPs."""
        return sum(self.run_cost(run, rows, columns) for run in self.runs)

    def run_cost(self, run: Run, rows: int, columns: int) -> float:
        """A product takes as long as its arithmetic or its memory traffic, whichever is more."""
        share = (self.tiles + 1) / (2 * self.tiles)

        def product(width: int, share: float, passes: int, dtype: jnp.dtype) -> float:
            rate = self.backend.float32_cost if dtype == FLOAT32 else 1
            traffic = passes * dtype.itemsize * self.backend.memory_cost
            return rows * width * max(2 * rows * share * rate, traffic)

        squares = sum(run_shape(run))
        gram, apply = product(columns, share, 1, self.dtype), product(columns, 1, 2, self.dtype)
        if self.narrow:
            return gram + (1 + squares) * apply
        small = product(rows, share, 1, self.run_dtype if len(run) > 1 else self.dtype)
        total = small if self.mirrors(run_shape(run)) else product(rows, 1, 1, self.run_dtype)
        return gram + apply + squares * small + (len(run) - 1) * (2 * small + total)


def product_dtype(rows: int, options: NewtonSchulz, backend: Backend) -> jnp.dtype:
    """The precision for blocks whose shorter side is `rows`."""
    if backend.half is None or options.dtype == FLOAT32 or rows < backend.half_rows:
        return FLOAT32
    return backend.half


def make_plan(rows: int, columns: int, options: NewtonSchulz, backend: Backend) -> IterationPlan:
    """The plan for a whole block with rows ≤ columns.

    Only this decides the polynomial, so that a block's update is the same on every mesh.
    """
    steps, dtype = schedule(options), product_dtype(rows, options, backend)
    tiles = tile_count(backend, rows, columns)

    def with_runs(runs: list[Run], run_dtype: jnp.dtype) -> IterationPlan:
        """Takes apart the runs that do not pay."""
        plan = IterationPlan(backend, dtype, run_dtype, (), tiles, steps.safety, options.eps)
        kept: list[Run] = []
        for run in runs:
            apart = [(triple,) for triple in run]
            cost_apart = sum(plan.run_cost(step, rows, columns) for step in apart)
            kept += [run] if plan.run_cost(run, rows, columns) < cost_apart else apart
        return dataclasses.replace(plan, runs=tuple(kept))

    spare = dtype == FLOAT32 and options.dtype != FLOAT32
    gain = _GAIN_WITH_SPARE_PRECISION if spare else _GAIN
    plans = [with_runs(_runs(steps.triples, gain, steps.steps), FLOAT32)]
    if backend.half_gain and dtype.name in steps.half_runs:
        half = with_runs(_runs(steps.triples, backend.half_gain, _LONGEST_HALF_RUN), dtype)
        plans.append(_with_margins(half) if steps.tight else half)
    # In a tie the first wins, so a polynomial is damped only where that buys time.
    return min(plans, key=lambda plan: plan.cost(rows, columns))


def _with_margins(plan: IterationPlan) -> IterationPlan:
    """Damps the step after each run, whose rounding may have overshot that step's range.

    Damping every step would be no safer, and would leave small singular values a sixth smaller.
    """
    runs = [plan.runs[0]]
    for before, (first, *rest) in itertools.pairwise(plan.runs):
        runs.append((damped(first, plan.backend.half_margin) if len(before) > 1 else first, *rest))
    return dataclasses.replace(plan, runs=tuple(runs))


def _runs(steps: Run, gain: float, longest: int) -> list[Run]:
    runs = [steps[:1]]
    for triple in steps[1:]:
        longer = (*runs[-1], triple)
        if len(longer) <= longest and math.prod(abs(a) for a, _, _ in longer) <= gain:
            runs[-1] = longer
        else:
            runs.append((triple,))
    return runs
