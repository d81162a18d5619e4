"""Derives a layout from the module types of a Flax NNX model."""

import glob
import re
from collections.abc import Mapping
from typing import Any

from muon_optax._common.paths import child, flatten
from muon_optax.layout import policy, routes
from muon_optax.layout.axes import Shape, trailing
from muon_optax.layout.policy import Kind, Reading
from muon_optax.layout.rules import Matrix, Rule


def layout_of(model: Any, rules: Mapping[str, Rule] | None = None) -> routes.ModelLayout:
    """The exact layout of an NNX model, which may be abstract (`nnx.eval_shape`) or scanned.

    Flax's own layers are read by type. A module of yours declares its splits, and any other
    rules, with patterns relative to itself:

        def muon_layout(self):
            return {"qkv/kernel": mx.Matrix(split=mx.Split.qkv(self.heads, self.head_dim))}

    Args:
        model: An `nnx.Module`.
        rules: Glob patterns that override the model. They come first, then the declarations of
            outer modules, then of inner ones, then types, then the `hidden_2d` policy.
    """
    from flax import nnx  # Here, so that `import muon_optax` does not load Flax.

    if not isinstance(model, nnx.Module):
        raise TypeError(
            f"layout_of takes an nnx.Module, got {type(model).__name__}. For a tree of "
            "parameters use the default layout, or a dict of patterns."
        )
    shapes = routes.shapes_of(flatten(nnx.state(model, nnx.Param)))
    routes.check_layout(rules)
    chosen = routes.match(rules or {}, list(shapes))
    known = {}
    for keys, module in sorted(nnx.iter_modules(model), key=lambda item: len(item[0])):
        prefix = "/".join(map(str, keys))
        if isinstance(module, nnx.Embed):
            known[child(prefix, "embedding")] = Reading(Kind.EMBEDDING, Matrix())
        for name, (shape, matrix) in _kernels(module).items():
            path = child(prefix, name)
            stored = shapes.get(path, shape)
            # A scan may put its axis inside the module's own, as MaxText's does.
            leads = len(stored) == len(shape) or stored[-len(shape) :] == shape
            known[path] = Reading(Kind.HIDDEN, matrix if leads else None)
        if hasattr(module, "muon_layout"):
            declared = {child(glob.escape(prefix), p): r for p, r in module.muon_layout().items()}
            routes.check_layout(declared)
            chosen = routes.match(declared, list(shapes)) | chosen
    decided = routes.decide(shapes, policy.read(shapes, known, chosen), chosen, "hidden_2d")
    return routes.ModelLayout(tuple(decided.items()))


def _kernels(module: Any) -> dict[str, tuple[Shape, Matrix]]:
    """The matrices of one of Flax's own layers, with their shapes before any stacking."""
    from flax import nnx

    if isinstance(module, nnx.LoRA):
        rank = module.lora_a.shape[-1]
        a, b = (module.in_features, rank), (rank, module.out_features)
        return {"lora_a": (a, Matrix()), "lora_b": (b, Matrix())}
    if isinstance(module, nnx.Linear):
        return {"kernel": ((module.in_features, module.out_features), Matrix())}
    if isinstance(module, nnx.LinearGeneral):
        inputs, outputs = module.in_features, module.out_features
        return {"kernel": ((*inputs, *outputs), trailing(len(inputs), len(outputs)))}
    if isinstance(module, nnx.Conv | nnx.ConvTranspose):
        shape = tuple(module.kernel_shape)
        if isinstance(module, nnx.ConvTranspose) and module.transpose_kernel:
            return {"kernel": (shape, Matrix((*range(-len(shape), -2), -1), -2))}
        return {"kernel": (shape, trailing(len(shape) - 1, 1))}
    if isinstance(module, nnx.Einsum) and (matrix := _einsum(module.einsum_str)):
        return {"kernel": (tuple(module.kernel_shape), matrix)}
    return {}


def _einsum(equation: str) -> Matrix | None:
    """The kernel's inputs are the axes that it contracts, and its outputs those that it adds."""
    x, kernel, result = re.split(",|->", equation)
    axes = dict(enumerate(kernel, -len(kernel)))
    inputs = [axis for axis, letter in axes.items() if letter not in result]
    outputs = [axis for axis, letter in axes.items() if letter in result and letter not in x]
    return Matrix(inputs, outputs) if inputs and outputs and "." not in kernel else None
