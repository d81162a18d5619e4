"""Agreement with the original PyTorch implementations; see reference/README.md."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import muon_optax as mx
from tests.compiling import older_emitters
from tests.truth import error

FOLDER = Path(__file__).parent / "reference"
CASES = json.loads((FOLDER / "cases.json").read_text())
ARRAYS = dict(np.load(FOLDER / "arrays.npz"))
OPTIONS = ("weight_decay", "momentum", "nesterov", "scale", "b1", "b2", "eps", "adam_decay")


def rule(entry):
    if isinstance(entry, dict):
        return mx.Matrix(split=mx.Split(**entry))
    return {"matrix": mx.Matrix(), "aux": mx.AUX}[entry]


@pytest.mark.parametrize("name", CASES)
def test_case(name):
    with older_emitters():
        check_case(name, xla_backend_optimization_level=0)


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=pytest.mark.long if i else ()) for i, n in enumerate(CASES)]
)
def test_case_fully_optimized(name):
    check_case(name)


def check_case(name, **compiler_options):
    case = CASES[name]
    layout = {leaf: rule(entry) for leaf, entry in case["layout"].items()}
    tx = mx.muon(
        case["learning_rate"],
        layout,
        max_norm=case.get("max_norm"),
        weight_decay_mask=dict.fromkeys(layout, True) if case.get("decay_every_leaf") else None,
        newton_schulz=mx.NewtonSchulz(case.get("coefficients", "jordan"), dtype=jnp.float32),
        **{key: case[key] for key in OPTIONS if key in case},
    )
    params = initial = {leaf: ARRAYS[f"{name}/params/{leaf}"] for leaf in layout}
    state, update = tx.init(params), jax.jit(tx.update, compiler_options=compiler_options)
    for step in range(3):
        grads = {leaf: ARRAYS[f"{name}/grads/{leaf}"][step] for leaf in layout}
        updates, state = update(grads, state, params)
        params = optax.apply_updates(params, updates)
        for key in {"grad_norm", "aux_grad_norm"} & case.keys():
            assert mx.metrics(state)[key] == pytest.approx(case[key][step], rel=1e-5)
    for leaf, start in initial.items():
        tolerance = case["aux_tolerance" if layout[leaf] is mx.AUX else "tolerance"]
        assert error(params[leaf] - start, ARRAYS[f"{name}/expected/{leaf}"] - start) < tolerance


def test_qk_clip():
    params = {"qkv": ARRAYS["qk_clip/qkv"]}
    tx = mx.qk_clip({"a": mx.Heads.fused("qkv", 3, 8, interleaved=True)}, threshold=50, alpha=0.5)
    logits = {"a": ARRAYS["qk_clip/max_logits"]}
    updates, _ = tx.update(
        optax.tree.zeros_like(params), tx.init(params), params, max_logits=logits
    )
    assert error(updates["qkv"], ARRAYS["qk_clip/expected"] - params["qkv"]) < 1e-5
