"""Counts one device's work in a compiled program.

`cost_analysis()` counts a loop's body once, so this reads the HLO and multiplies by trip counts.
"""

import dataclasses
import math
import re

import jax

_SHAPE = re.compile(r"\b(pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_LINE = re.compile(r"\s*(?:ROOT )?%(\S+) = (.*?) ([a-z][a-z-]*)\((.*)")
_COLLECTIVE = re.compile(
    r"(all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)(-start)?"
)


@dataclasses.dataclass
class Cost:
    """For one device and one call.

    Attributes:
        flops: Those of matrix products.
        collectives: How many are executed.
        bytes: The sizes of their results, added up.
        temporary: The compiler's figure for temporary memory, in bytes.
        cycles: The TPU compiler's estimate of the time. It has none for a Pallas kernel.
    """

    flops: int = 0
    collectives: int = 0
    bytes: int = 0
    temporary: int = 0
    cycles: int = 0


@dataclasses.dataclass(frozen=True)
class _Instruction:
    shape: str
    opcode: str
    rest: str


def count(compiled: jax.stages.Compiled) -> Cost:
    """The cost of a compiled program."""
    computations: dict[str, dict[str, _Instruction]] = {}
    for line in compiled.as_text().splitlines():
        if header := re.match(r"(ENTRY )?%(\S+) \(.*\{$", line):
            body = computations["ENTRY" if header[1] else header[2]] = {}
        elif found := _LINE.match(line):
            body[found[1]] = _Instruction(*found.groups()[1:])
    cost = Cost(temporary=compiled.memory_analysis().temp_size_in_bytes)

    def visit(name: str, times: int, seen: set[str], fused: bool = False) -> None:
        for op in computations[name].values():
            if not fused and (estimate := re.search(r'"estimated_cycles":"(\d+)"', op.rest)):
                cost.cycles += times * int(estimate[1])
            if op.opcode in ("dot", "convolution") or 'custom_call_target="__cublas' in op.rest:
                cost.flops += times * _flops(op, computations[name])
            elif kind := _COLLECTIVE.fullmatch(op.opcode):
                # A TPU's asynchronous collective shows in several fusions, under one chain id.
                chain = re.search(r'chain_id="(\d+)"', op.rest)
                if not chain or chain[1] not in seen:
                    seen.update([chain[1]] if chain else [])
                    cost.collectives += times
                    cost.bytes += times * _result_bytes(op.shape, kind)
            elif op.opcode == "while":
                body = re.search(r"body=%([\w.-]+)", op.rest)[1]
                visit(body, times * _trips(op, computations), set())
            elif op.opcode == "conditional":  # Counted as if every branch ran.
                branches = re.search(r"branch_computations=\{(.*?)\}", op.rest)[1]
                for branch in re.findall(r"%([\w.-]+)", branches):
                    visit(branch, times, set())
            elif op.opcode in ("fusion", "call", "async-start"):
                called = re.search(r"(?:calls|to_apply)=%([\w.-]+)", op.rest)[1]
                visit(called, times, seen, fused or op.opcode == "fusion")

    visit("ENTRY", 1, set())
    return cost


def _dims(shape: str) -> list[int]:
    return [int(n) for n in _SHAPE.search(shape)[3].split(",") if n]


def _result_bytes(shape: str, kind: re.Match) -> int:
    sizes = [math.prod(_dims(s[0])) * int(s[2] or 8) // 8 for s in _SHAPE.finditer(shape)]
    # These starts give the operand back beside the result.
    return max(sizes) if kind[2] and kind[1] != "all-reduce" else sum(sizes)


def _flops(op: _Instruction, scope: dict[str, _Instruction]) -> int:
    left, right = (_dims(scope[name].shape) for name in re.findall(r"%([\w.-]+)", op.rest)[:2])
    if op.opcode == "dot":
        axes = re.search(r"lhs_contracting_dims=\{([\d,]*)\}", op.rest)[1].split(",")
        depth = math.prod(left[int(axis)] for axis in axes if axis)
    elif op.opcode == "custom-call":
        axes = re.search(r'"lhs_contracting_dimensions":\[(.*?)\]', op.rest)[1]
        depth = math.prod(left[int(axis)] for axis in re.findall(r"\d+", axes))
    else:  # A TPU's product, whose window only stands for batch axes.
        depth = right[re.search(r"dim_labels=\w+_(\w+)->", op.rest)[1].index("i")]
    return 2 * math.prod(_dims(op.shape)) * depth


def _trips(op: _Instruction, computations: dict[str, dict[str, _Instruction]]) -> int:
    if known := re.search(r'known_trip_count":\{"n":"(\d+)"', op.rest):
        return int(known[1])
    condition = computations[re.search(r"condition=%([\w.-]+)", op.rest)[1]]
    [limit] = (op.rest for op in condition.values() if op.opcode == "constant")
    return int(limit.partition(")")[0])  # JAX's loops count from zero.
