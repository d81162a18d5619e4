"""Which runs the sweep makes: the tuning, and then the comparison on seeds that it never saw."""

from collections.abc import Callable
from typing import NamedTuple

from benchmarks.sweep.contenders import Settings, fast
from benchmarks.sweep.runs import Log
from benchmarks.sweep.search import RATES, along_rates, bracket, descend, scaled, tune

STEPS = 300  # AdamW's. Its loss after them is the target.
SHORT = 156  # The length at which the others are tuned.
HELD_BACK = (101, 102)
ADAMW, FAST, OPTAX, POLAR = "AdamW", "mx.fast_muon", "Optax's Muon", "Optax, Polar Express"
# Each at the best of five single rates, and otherwise at its defaults.
UNTUNED = {"mx.muon": Settings("ours", 0.01), "Optax's Muon": Settings("optax_defaults", 0.02)}


class Curve(NamedTuple):
    """One contender's losses on one seed, by the length of the run; and AdamW's loss."""

    losses: dict[int, float]
    target: float


def tuned_adamw(log: Log) -> Settings:
    """Every number from the proxy, and then the hidden rate from the default model."""
    start = Settings("adamw", 0.005, 0.04, 0.01, 0.02, b1=0.8, warmup=0.2)
    best = tune(lambda s: log.loss("proxy", s, STEPS), start, 30)
    rates = [scaled(best, factor, "rate") for factor in (1, 0.5, 2**-0.5, 2**0.5)]
    return min(rates, key=lambda s: log.loss("default", s, STEPS))


def _muon_on_the_proxy(log: Log) -> Settings:
    start = Settings("ours", 0.04, 0.04, 0.01, 0.02, momentum=0.8, b1=0.8, decay=0.75)
    start = start._replace(clip_all=True, hyperball=True, normuon=True)
    return tune(lambda s: log.loss("proxy", s, SHORT), start, 22)


def rules(log: Log) -> dict[str, list[float]]:
    """What each change to the tuned Muon adds to the proxy's loss. Close ones get three seeds."""
    best = _muon_on_the_proxy(log)
    plain = scaled(best._replace(hyperball=False), 2**-0.5, "rate")
    vector = best.vector_rate
    trials = {
        "one rate for Adam's leaves": (best._replace(embedding_rate=vector, head_rate=vector), 1),
        "no NorMuon": (best._replace(normuon=False), 1),
        "no Hyperball": (plain, 1),
        "no clip_all": (best._replace(clip_all=False), 1),
        "no averaging": (best._replace(final_fraction=0.0, average=0.0), 3),
        "EMA-Nesterov": (best._replace(lookahead=0.3), 3),
        "Q, K and V by head": (best._replace(per_head=True), 3),
        "Adam's second moment": (best._replace(richer_momentum=True, square_power=0.5), 1),
        "two momenta": (best._replace(richer_momentum=True, slow_share=0.2), 1),
        "1 − √t": (best._replace(power=0.5), 1),
        "Muown": (plain._replace(muown=True, gain_rate=vector / 2), 1),
    }
    return {
        name: [
            log.loss("proxy", trial, SHORT, seed) - log.loss("proxy", best, SHORT, seed)
            for seed in range(seeds)
        ]
        for name, (trial, seeds) in trials.items()
    }


def tuned_muon(log: Log) -> Settings:
    """As for AdamW. `mx.fast_muon` holds these numbers, rounded."""
    proxy = _muon_on_the_proxy(log)._replace(final_fraction=0.0, average=0.0)
    wider = scaled(proxy, 2**-0.5, *RATES)
    rates = [scaled(wider, factor, "rate") for factor in (1, 2**-0.5, 2**0.5)]
    return min(rates, key=lambda s: log.loss("default", s, SHORT))


def tuned_optax(log: Log) -> Settings:
    """Our momentum, schedule and auxiliary rates, with a hidden rate and a decay of its own."""

    def on_proxy(settings: Settings) -> float:
        return log.loss("proxy", settings, SHORT)

    start = tuned_muon(log)._replace(optimizer="optax", rate=0.04, weight_decay=0.3)
    start = start._replace(clip_all=False, hyperball=False, normuon=False)
    best = descend(on_proxy, start, along_rates(start, 2, "rate"))
    best = min((best._replace(weight_decay=decay) for decay in (0.3, 0.1, 0.0)), key=on_proxy)
    return min([best, scaled(best, 0.5, "rate")], key=lambda s: log.loss("default", s, SHORT))


def on_the_default_model(log: Log) -> dict[str, list[Curve]]:
    """A curve for each contender and held-back seed."""
    adamw, optax = tuned_adamw(log), tuned_optax(log)
    rivals = {
        OPTAX: (lambda _: optax, SHORT),
        POLAR: (lambda _: optax._replace(optimizer="optax_polar"), SHORT),
        FAST: (fast, 144),
    }
    curves: dict[str, list[Curve]] = {name: [] for name in (ADAMW, *rivals)}
    for seed in HELD_BACK:
        target = log.loss("default", adamw, STEPS, seed)
        curves[ADAMW].append(Curve({STEPS: target}, target))
        for name, (settings, start) in rivals.items():
            losses = bracket(_by_length(log, "default", settings, seed), start, target)
            curves[name].append(Curve(losses, target))
    return curves


def untuned(log: Log) -> dict[str, list[float]]:
    """By how much each ends above the tuned AdamW after as many steps, by held-back seed."""
    adamw = tuned_adamw(log)
    return {
        name: [
            log.loss("default", settings, STEPS, seed) - log.loss("default", adamw, STEPS, seed)
            for seed in HELD_BACK
        ]
        for name, settings in UNTUNED.items()
    }


def on_the_large_model(log: Log) -> dict[str, list[Curve]]:
    """AdamW has its hidden rate tuned again, and `mx.fast_muon` is taken as it is."""
    seed, adamw = HELD_BACK[0], tuned_adamw(log)
    rates = [adamw._replace(rate=rate) for rate in (0.0025, 0.0012, 0.00063)]
    target = min(log.loss("large", settings, STEPS, seed) for settings in rates)
    losses = bracket(_by_length(log, "large", fast, seed), SHORT, target, factor=1.4)
    return {ADAMW: [Curve({STEPS: target}, target)], FAST: [Curve(losses, target)]}


def _by_length(
    log: Log, task: str, settings: Callable[[int], Settings], seed: int
) -> Callable[[int], float]:
    return lambda steps: log.loss(task, settings(steps), steps, seed)
