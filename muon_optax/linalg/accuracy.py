"""Measures a fast path against float64, on blocks whose singular values are known."""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np

from muon_optax.linalg.plan import FLOAT32, IterationPlan


class Accuracy(NamedTuple):
    """How a plan did, beside what it may.

    Attributes:
        error: The largest relative distance from its polynomial in float64.
        norm: The largest spectral norm of a result.
        right: Whether both are within bounds.
    """

    error: float
    norm: float
    right: bool


@dataclasses.dataclass(frozen=True)
class Specimens:
    """Blocks with rows ≤ columns and flat, 1/i, 1/i² and rank-one spectra."""

    left: np.ndarray
    spectra: np.ndarray
    right: np.ndarray

    @functools.cached_property
    def blocks(self) -> np.ndarray:
        """The blocks, in float32."""
        return np.stack([(self.left * s) @ self.right for s in self.spectra]).astype(np.float32)

    def judge(self, results: np.ndarray, plan: IterationPlan) -> Accuracy:
        """Compares what became of `blocks` under a plan with what should have.

        The distance counts for the first two spectra only. The others have singular values below
        the rounding of the input, which the iteration rightly multiplies by a thousand.
        """
        results = np.asarray(results, np.float64)
        if not np.isfinite(results).all():
            return Accuracy(np.inf, np.inf, right=False)
        errors = []
        for result, s in zip(results[:2], self.spectra, strict=False):
            expected = (self.left * _polynomial(plan, s / np.linalg.norm(s))) @ self.right
            errors.append(np.linalg.norm(result - expected) / np.linalg.norm(expected))
        error, norm = (
            float(max(errors)),
            float(np.linalg.eigvalsh(results @ results.mT).max() ** 0.5),
        )
        peak = _polynomial(plan, np.geomspace(1e-6, 1, 100_000)).max()
        tolerance = 1e-3 if plan.dtype == FLOAT32 else 0.08
        return Accuracy(error, norm, error <= tolerance and norm <= max(1.15, 1.02 * peak))


@functools.cache
def specimens(rows: int, columns: int) -> Specimens:
    """Seeded blocks of a shape."""
    rng, i = np.random.default_rng(0), np.arange(1.0, rows + 1)
    u, v = (np.linalg.qr(rng.standard_normal((n, rows)))[0] for n in (rows, columns))
    return Specimens(u, np.stack([i**0, 1 / i, 1 / i**2, 1.0 * (i == 1)]), v.T)


def _polynomial(plan: IterationPlan, s: np.ndarray) -> np.ndarray:
    s = s / plan.safety
    for a, b, c in (triple for run in plan.runs for triple in run):
        s = a * s + b * s**3 + c * s**5
    return s
