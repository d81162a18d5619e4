"""The sweep's tables and plot."""

import itertools
import math
import statistics

from matplotlib.figure import Figure

from benchmarks.sweep.protocol import STEPS, Curve

Curves = dict[str, list[Curve]]


def steps_to_target(curve: Curve) -> float:
    """Where finished runs reach the target, interpolated in log length; or else NaN."""
    points = sorted(curve.losses.items())
    for (short, high), (long, low) in itertools.pairwise(points):
        if high > curve.target >= low:
            return short * (long / short) ** ((high - curve.target) / (high - low))
    return next((steps for steps, loss in points if loss == curve.target), math.nan)


def table(curves: Curves, seconds: dict[str, float] | None = None) -> str:
    """Each seed's steps to the target, and their mean as a share and in CPU seconds."""
    lines = ["| Optimizer | Steps to AdamW's loss | Share | ms a step | CPU seconds |"]
    lines.append("|---|--:|--:|--:|--:|")
    for name, seeds in curves.items():
        needed = [steps_to_target(curve) for curve in seeds]
        mean, time = statistics.fmean(needed), " | "
        if seconds:
            time = f"{seconds[name] * 1e3:.0f} | {mean * seconds[name]:.0f}"
        each = ", ".join(f"{steps:.0f}" for steps in needed)
        lines.append(f"| {name} | {each} | {mean / STEPS:.0%} | {time} |")
    return "\n".join(lines)


def plot(panels: dict[str, Curves]) -> Figure:
    """A panel for each model, with a point for each finished run."""
    figure = Figure(figsize=(4.6 * len(panels), 3.6), layout="constrained")
    colours = {name: f"C{i}" for i, name in enumerate(next(iter(panels.values())))}
    for i, (title, curves) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(1, len(panels), i)
        axes.axhline(0, color="black", linewidth=0.8, linestyle=":")
        for name, seeds in curves.items():
            for curve in seeds:
                lengths = sorted(curve.losses)
                above = [curve.losses[steps] - curve.target for steps in lengths]
                label = name if curve is seeds[0] else None
                axes.plot(lengths, above, "o-", color=colours[name], label=label)
        axes.set(title=title, xlabel="steps in the whole run", ylabel="held-out loss less AdamW's")
        axes.set_xlim(0, 1.05 * STEPS)
        axes.legend(loc="upper right")
    return figure
