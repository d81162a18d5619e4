"""Counts the products' FLOPs in one device's step, lowered for TPU and for GPU, beside Optax's.

    python -m benchmarks.flops

It needs no accelerator and no plugin: the figures are read from the lowered StableHLO.
"""

import math
import re
from typing import Any

import jax
import jax.numpy as jnp
import optax

import muon_optax as mx
from benchmarks.workloads import ACCELERATOR, Shapes

CONTENDERS = {
    "default": mx.NewtonSchulz(),
    'symmetric="off"': mx.NewtonSchulz(symmetric="off"),
    '"cubic"': mx.NewtonSchulz("cubic"),
}


def lowered_flops(fn: Any, platform: str, *args: Any) -> int:
    """The FLOPs of every `dot_general`, each times the trip counts of the loops around it."""
    module = jax.jit(fn).trace(*args).lower(lowering_platforms=(platform,)).compiler_ir()
    functions = {op.name.value: op for op in module.body.operations if op.regions}

    def inside(op: Any) -> int:
        return sum(of(o) for region in op.regions for block in region for o in block.operations)

    def of(op: Any) -> int:
        match op.operation.name:
            case "stablehlo.dot_general":
                numbers = str(op.attributes["dot_dimension_numbers"])
                axes = re.search(r"lhs_contracting_dimensions = \[(.*?)\]", numbers)[1].split(",")
                depth = math.prod(op.operands[0].type.shape[int(axis)] for axis in axes)
                return 2 * math.prod(op.result.type.shape) * depth
            case "func.call":
                return inside(functions[op.attributes["callee"].value])
            case "stablehlo.while":  # JAX's loops count from zero to a constant.
                [limit] = (o for o in op.regions[0].blocks[0] if o.name == "stablehlo.constant")
                return int(limit.attributes["value"].get_splat_value().value) * inside(op)
        return inside(op)

    return inside(functions["main"])


def step_flops(method: mx.NewtonSchulz | None, shapes: Shapes, platform: str) -> int:
    """The FLOPs of an update: ours with a `method`, or Optax's."""
    params = {name: jax.ShapeDtypeStruct(shape, jnp.float32) for name, shape in shapes.items()}
    if method is None:
        tx = optax.contrib.muon(1e-3)
    else:
        tx = mx.muon(1e-3, {"*": mx.Matrix()}, newton_schulz=method)
    return lowered_flops(tx.update, platform, params, jax.eval_shape(tx.init, params), params)


def main() -> None:
    jax.config.update("jax_platforms", "cpu")
    print("FLOPs over Optax's, TPU / GPU\n")
    print(f"| Workload | {' | '.join(CONTENDERS)} |\n|---|{'--:|' * len(CONTENDERS)}")
    for name, shapes in ACCELERATOR.items():
        peer = step_flops(None, shapes, "tpu")
        cells = [
            " / ".join(f"{step_flops(method, shapes, p) / peer:.3f}" for p in ("tpu", "cuda"))
            for method in CONTENDERS.values()
        ]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
