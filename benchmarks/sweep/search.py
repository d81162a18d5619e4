"""A search for settings, by coordinates; and one for the length that reaches a loss."""

import itertools
import math
from collections.abc import Callable, Iterator

from benchmarks.sweep.contenders import Settings

Loss = Callable[[Settings], float]

RATES = ("rate", "embedding_rate", "head_rate", "vector_rate")
_BETAS = (0.0, 0.5, 0.65, 0.8, 0.9, 0.95, 0.98)
# The rungs of each other coordinate. Averaging goes with a rate that ends above zero.
LADDERS: dict[tuple[str, ...], list[tuple[float, ...]]] = {
    ("momentum",): [(beta,) for beta in _BETAS],
    ("b1",): [(beta,) for beta in _BETAS],
    ("warmup",): [(0.0,), (0.05,), (0.1,), (0.2,), (0.3,), (0.45,)],
    ("decay",): [(0.1,), (0.3,), (0.5,), (0.75,), (1.0,)],
    ("final_fraction", "average"): [(0, 0), (0.1, 0.05), (0.25, 0.1), (0.5, 0.15), (1.0, 0.2)],
    ("power",): [(0.5,), (1.0,)],
    ("b2",): [(0.8,), (0.9,), (0.95,), (0.99,), (0.999,)],
    ("weight_decay",): [(0.0,), (0.1,), (0.3,), (1.0,)],
}


def scaled(settings: Settings, factor: float, *rates: str) -> Settings:
    """The settings with some rates multiplied, and rounded so that a way back meets a known run."""
    return settings._replace(**{r: _on_grid(getattr(settings, r) * factor) for r in rates})


def _on_grid(rate: float) -> float:
    """The nearest of 0.01 times the powers of √2, to two digits."""
    return float(f"{0.01 * 2 ** (round(2 * math.log2(rate / 0.01)) / 2):.2g}")


def along_rates(start: Settings, factor: float, *rates: str) -> list[Iterator[Settings]]:
    """Ever higher rates, and ever lower ones."""

    def way(factor: float) -> Iterator[Settings]:
        return (scaled(start, factor**i, *rates) for i in itertools.count(1))

    return [way(factor), way(1 / factor)]


def _along_ladder(start: Settings, names: tuple[str, ...]) -> list[Iterator[Settings]]:
    rungs = [start._replace(**dict(zip(names, rung, strict=True))) for rung in LADDERS[names]]
    at = rungs.index(start)
    return [iter(rungs[at + 1 :]), reversed(rungs[:at])]


def descend(loss: Loss, start: Settings, ways: list[Iterator[Settings]]) -> Settings:
    """Follows the first way that lowers the loss, for as long as it does."""
    best = start
    for way in ways:
        for settings in way:
            if not loss(settings) < loss(best):
                break
            best = settings
        if best != start:
            break
    return best


def tune(loss: Loss, start: Settings, runs: int) -> Settings:
    """The best settings that so many runs find: rates by factors of 2, and then of √2."""
    seen: dict[Settings, float] = {}

    def rationed(settings: Settings) -> float:
        if settings not in seen and len(seen) < runs:
            seen[settings] = loss(settings)
        return seen.get(settings, math.inf)

    best, before = start, None
    rationed(start)
    for factor in itertools.chain([2.0], itertools.repeat(2**0.5)):
        if len(seen) == before:
            break
        before = len(seen)
        for rate in RATES:
            best = descend(rationed, best, along_rates(best, factor, rate))
        for names in LADDERS:
            if names != ("momentum",) or best.optimizer != "adamw":
                best = descend(rationed, best, _along_ladder(best, names))
    return best


def bracket(
    loss: Callable[[int], float], start: int, target: float, factor: float = 1.2
) -> dict[int, float]:
    """Losses by length, from `start` on by `factor`, until they lie on both sides of `target`.

    It gives up after five runs.
    """
    losses = {start: loss(start)}
    reached, steps = losses[start] <= target, start
    while (losses[steps] <= target) == reached and len(losses) < 5:
        steps = round(steps / factor if reached else steps * factor)
        losses[steps] = loss(steps)
    return losses
