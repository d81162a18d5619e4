"""The sweep: its search on a known surface, its published figures, and a real run."""

import math
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

import muon_optax as mx
from benchmarks.sweep import protocol, report, search
from benchmarks.sweep.__main__ import main
from benchmarks.sweep.contenders import Settings, build, fast
from benchmarks.sweep.runs import Log, Run, schedule
from muon_optax.train import load_config
from tests.models.helpers import MHA, make_model, weights_of
from tests.train.helpers import write_corpus
from tests.truth import error

pytestmark = pytest.mark.usefixtures("quick_compiles")

ROOT = Path(__file__).parent.parent


def test_the_search_finds_the_least_loss_and_keeps_to_its_runs():
    tried = []

    def loss(s):
        tried.append(s)
        return math.log(s.rate / 0.16) ** 2 + math.log(s.head_rate / 0.0025) ** 2 + abs(s.b1 - 0.65)

    best = search.tune(loss, Settings("adamw"), 100)
    assert best == Settings("adamw", 0.16, head_rate=0.0025, b1=0.65)
    tried.clear()
    search.tune(loss, Settings("adamw"), 7)
    assert len(tried) == 7


@pytest.mark.parametrize("start", [100, 200])
def test_the_steps_to_a_loss_are_interpolated_and_never_extrapolated(start):
    def steps_to(length):
        target = -math.log(length)
        losses = search.bracket(lambda n: -math.log(n), start, target)
        return report.steps_to_target(protocol.Curve(losses, target))

    assert steps_to(150) == pytest.approx(150)
    assert math.isnan(steps_to(1000))


def test_the_published_runs_are_whole_and_give_the_documented_steps(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("benchmarks.sweep.runs.Trainer", None)  # No run may be missing.
    log = shutil.copy(ROOT / "benchmarks/sweep/published.jsonl", tmp_path)
    main(["--log", log, "--large", "--plot", str(tmp_path / "plot.png")])
    page = (ROOT / "docs/fewer-steps.md").read_text(encoding="utf-8").replace("`", "")
    rows = [line for line in capsys.readouterr().out.splitlines() if "% |" in line]
    assert len(rows) == 6
    assert all(row.partition("%")[0] in page for row in rows)
    tuned = protocol.tuned_muon(Log(Path(log), {}))
    assert fast(protocol.SHORT).numbers() == pytest.approx(tuned.numbers(), rel=0.03)


def test_the_sweeps_winner_is_fast_muon():
    model, settings = make_model(MHA), fast(8)
    params, ours = weights_of(model), mx.fast_muon(8, mx.layout_of(model))

    def updates(at):
        def step(state, now):
            grads = jax.tree.map(lambda x: now * jnp.cos(9 * now * x), params)
            return at(now).update(grads, state, params)[::-1]

        return jax.lax.scan(step, at(1.0).init(params), schedule(settings, 8))[1]

    with jax.numpy_dtype_promotion("standard"):
        swept = updates(lambda now: build(model, settings, now, jnp.int32(8)))
    assert max(jax.tree.leaves(jax.tree.map(error, swept, updates(lambda _: ours)))) < 1e-3


@pytest.mark.parametrize(
    "settings",
    [
        Settings("adamw", 0.03, 0.03, 0.03, 0.03),
        pytest.param(Settings("optax", 0.03, 0.03, 0.03, 0.03), marks=pytest.mark.long),
        pytest.param(
            fast(30)._replace(per_head=True, richer_momentum=True, hyperball=False, muown=True),
            marks=pytest.mark.long,
        ),
    ],
)
def test_a_contender_learns_and_its_run_is_kept(settings, tmp_path):
    table = {"model": {"width": 16, "layers": 1, "heads": 2, "hidden": 32}, "steps": 30}
    table |= {"batch_size": 2, "seq_len": 16, "data.shuffle_window": 512, "data.holdout": 0.1}
    config = load_config(None, table, data=str(write_corpus(tmp_path / "corpus")))
    with jax.numpy_dtype_promotion("standard"):
        loss = Log(tmp_path / "log", {"tiny": lambda: config}).loss("tiny", settings, 30)
    assert loss < 0.8 * math.log(258)
    assert Log(tmp_path / "log", {}).losses == {("tiny", Run(settings, 30, 0)): loss}
