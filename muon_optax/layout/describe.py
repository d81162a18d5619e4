"""A table of what the optimizer will do with each leaf."""

import collections
import html
import math

from muon_optax._common.paths import PyTree, flatten
from muon_optax.layout.blocks import Blocks
from muon_optax.layout.routes import Layout, check_layout, resolve, shapes_of
from muon_optax.layout.scales import scale_rule

_HEADER = ("leaf", "shape", "route", "blocks (in×out)", "scale", "decay")


class Table(str):
    """Text that shows itself unquoted in a REPL, and in a fixed-width font in a notebook."""

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return f'<pre style="white-space: pre; overflow-x: auto">{html.escape(self)}</pre>'


def describe(params: PyTree, layout: Layout = None, *, scale: str = "match_rms_adamw") -> str:
    """A row a leaf: its route, its blocks, their scale factors, and whether it decays.

    Only shapes are read, so `params` may come from `jax.eval_shape`.
    """
    check_layout(layout)
    rule, leaves = scale_rule(scale), flatten(params)
    shapes = shapes_of(leaves)
    rows: list[tuple[str, ...]] = [_HEADER]
    totals = {"muon": 0, "adam": 0}
    for path, route in resolve(leaves, layout).items():
        shape = shapes[path]
        name, sizes, factors = "adam", "-", "-"
        if route.matrix:
            blocks = Blocks.of(path, shape, route.matrix)
            batch = math.prod(shape[axis] for axis in blocks.batch_axes)
            counts = collections.Counter(blocks.fan_outs)
            name = "muon"
            sizes = ", ".join(f"{n * batch} of {blocks.fan_in}×{out}" for out, n in counts.items())
            sizes += f", padding {blocks.split.padding}" if blocks.split.padding else ""
            factors = ", ".join(f"{rule(blocks.fan_in, out):.3g}" for out in counts)
        totals[name] += math.prod(shape)
        rows.append((path, str(list(shape)), name, sizes, factors, "yes" if route.decay else "no"))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, tuple("-" * width for width in widths))
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    lines.append(f"Muon updates {totals['muon']:,} parameters, Adam {totals['adam']:,}.")
    return Table("\n".join(lines))
