"""The scripts in train/ learn what they set out to."""

import random
import runpy
import sys

import pytest

from muon_optax.data import HFDataLoader
from muon_optax.train import load_config, train
from tests.models.helpers import unsplit_compiles
from tests.train.helpers import ROOT, write_corpus


@pytest.fixture(autouse=True)
def quick(quick_compiles):
    with unsplit_compiles():
        yield


@pytest.fixture
def run(monkeypatch, capsys):
    def run(script, *arguments):
        monkeypatch.setattr(sys, "argv", [script, *map(str, arguments)])
        runpy.run_path(str(ROOT / "train" / script), run_name="__main__")
        return capsys.readouterr().out.splitlines()

    return run


def last_number(line):
    return float(line.split()[-1])


def test_the_linen_loop_learns_to_sort(run):
    losses = [last_number(line) for line in run("linen_loop.py") if line.startswith("step")]
    assert losses[0] > 2
    assert losses[-1] < 0.2


def test_the_prompt_loop_solves_prompts_and_never_draws_a_retired_one(run, monkeypatch):
    retired, exclude, draw = set(), HFDataLoader.exclude_index, HFDataLoader.__next__

    def record(loader, index):
        retired.add(index)
        exclude(loader, index)

    def check(loader):
        batch = draw(loader)
        assert retired.isdisjoint(batch["dataset_index"])
        return batch

    monkeypatch.setattr(HFDataLoader, "exclude_index", record)
    monkeypatch.setattr(HFDataLoader, "__next__", check)
    lines = run("grpo_loop.py")
    assert last_number(lines[0]) == 0
    assert last_number(lines[-1]) == len(retired) > 80


def write_pairs(file, count, seed):
    """Pairs in GLUE's format, with stray quotes. The label is whether the second has "muon"."""
    rng, lines = random.Random(seed), ["Sentence1\tSentence2\tLabel"]
    for _ in range(count):
        first, second = (" ".join(rng.sample(["muon", "the", "of", "step"], 2)) for _ in range(2))
        lines.append(f'"{first[-2:]}\t{second}\t{"yes" if "muon" in second else "no"}')
    file.write_text("\r\n".join(lines), encoding="utf-8-sig")
    return file


def test_a_classifier_is_fine_tuned_from_a_masked_lm(run, tmp_path):
    model = {"kind": "encoder", "width": 16, "layers": 1, "heads": 2, "hidden": 32}
    settings = {"model": model, "steps": 10, "seq_len": 24, "mesh.data": 1, "eval.batches": 0}
    settings |= {"out": str(tmp_path / "run"), "data.shuffle_window": 512}
    train(load_config(None, settings, data=str(write_corpus(tmp_path / "corpus") / "*")))
    files = write_pairs(tmp_path / "train.tsv", 300, 0), write_pairs(tmp_path / "dev.tsv", 70, 1)
    command = ["classify.py", tmp_path / "run", *files, "--text", "sentence1", "sentence2"]

    assert "70 of 70" in run(*command, "--unquoted", "--learning-rate", "0.03")[-1]
    with files[1].open("a") as file:
        file.write("\r\nthe\tof\t")
    with pytest.raises(SystemExit, match=r"dev\.tsv, row 71: label is empty"):
        run(*command, "--unquoted")
