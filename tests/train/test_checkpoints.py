import asyncio
import contextlib
import json
import shutil
import time
import zlib

import filelock
import jax.numpy as jnp
import orbax.checkpoint as ocp
import pytest
from etils import epath

from muon_optax.data import DataError
from muon_optax.train import TrainError, train
from muon_optax.train.storage.checkpoints import Checkpoints, Record, restore_newest
from tests.train.helpers import contents, rewound, rows_of, steps_saved, write_corpus


def test_a_resumed_run_repeats_every_number(project, finished, tmp_path):
    out = rewound(finished, tmp_path / "run", 8)
    with (out / "metrics.jsonl").open("a") as file:
        file.write('{"step": 25, "lo')
    (out / "checkpoints" / "8" / "commit_success.txt").unlink()  # On a disk the name says as much.
    moved = shutil.copytree(project.corpus, tmp_path / "moved")
    train(project.config(out, {"checkpoint": {"every": 5, "keep": 2}}, moved))
    assert rows_of(out) == rows_of(finished)
    assert steps_saved(out) == [20, 24]
    assert not (out / "metrics.previous.jsonl").exists()

    before = contents(out / "checkpoints")
    assert train(project.config(out)).step == 24
    assert (rows_of(out), contents(out / "checkpoints")) == (rows_of(finished), before)


def largest_file(checkpoint):
    return max(checkpoint.glob("state/ocdbt.process_0/d/*"), key=lambda path: path.stat().st_size)


def flip_a_bit(checkpoint):
    data = bytearray(largest_file(checkpoint).read_bytes())
    data[len(data) // 2] ^= 1
    largest_file(checkpoint).write_bytes(data)


def cut_the_arrays_short(checkpoint):
    largest_file(checkpoint).write_bytes(b"cut")


def change_the_data_position(checkpoint):
    file = checkpoint / "record" / "metadata"
    record = json.loads(file.read_text())
    record["data"]["step"] += 1
    file.write_text(json.dumps(record))


def delete_every_file(checkpoint):
    for file in contents(checkpoint):
        file.unlink()


def empty_every_file(checkpoint):
    for file in contents(checkpoint):
        file.write_bytes(b"")


@pytest.mark.parametrize(
    "damage",
    [
        flip_a_bit,
        cut_the_arrays_short,
        change_the_data_position,
        delete_every_file,
        empty_every_file,
    ],
)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(
    project, finished, tmp_path, caplog, damage
):
    out = rewound(finished, tmp_path / "run", 16)
    damage(out / "checkpoints" / "16")
    train(project.config(out))
    assert "16 is damaged" in caplog.text
    assert rows_of(out) == rows_of(finished)
    assert steps_saved(out) == [8, 16, 24]
    assert (out / "checkpoints" / "16.damaged").is_dir()


def test_a_failed_read_abandons_no_other(tmp_path, monkeypatch):
    arrays = {f"x{i}": jnp.ones(4) for i in range(20)}
    with contextlib.closing(Checkpoints(epath.Path(tmp_path), start=0, keep=1)) as checkpoints:
        checkpoints.save(arrays, Record(1, {}, None, None, {}))
    abandoned, close = [], asyncio.SelectorEventLoop.close

    def spy(loop):
        abandoned.extend(asyncio.all_tasks(loop))
        close(loop)

    monkeypatch.setattr(asyncio.SelectorEventLoop, "close", spy)
    with pytest.raises(TrainError, match="no checkpoint in"):
        # The wrong shape fails before the other arrays' contents are read.
        restore_newest(epath.Path(tmp_path), lambda _: arrays | {"x0": jnp.ones(5)})
    assert not abandoned


def refusal(config, out):
    """The error that stops a run, which must leave its folder as it was."""
    before = contents(out)
    with pytest.raises((TrainError, DataError)) as error:
        train(config)
    assert contents(out) == before
    return str(error.value)


@pytest.fixture
def out(finished, tmp_path):
    return rewound(finished, tmp_path / "run", 16)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model.rope_theta": 500}, "model.rope_theta: was 10000.0, now 500.0"),
        ({"optimizer.layout": {"*/qkv/*": "matrix"}}, 'layout.*/qkv/*: was unset, now "matrix"'),
        ({"optimizer.name": "adamw"}, 'optimizer.name: was "muon", now "adamw"'),
        ({"optimizer.master_weights": True}, "optimizer.master_weights: was false, now true"),
        ({"data.holdout": 0.2}, "data.holdout: was 0.1, now 0.2"),
        ({"seed": 1}, "seed: was 0, now 1"),
        ({"steps": 12}, "is at step 16, beyond steps = 12"),
    ],
)
def test_another_run_is_refused_with_the_difference(project, out, change, message):
    assert message in refusal(project.config(out, change), out)


def test_other_files_are_refused(project, out, tmp_path):
    other = write_corpus(tmp_path / "other", seed=1)
    assert "other data" in refusal(project.config(out, data=other), out)


def test_a_second_run_in_the_folder_is_refused(project, out):
    with filelock.FileLock(out / ".lock"):
        assert "another run is using" in refusal(project.config(out), out)


def test_nothing_restarts_in_silence_when_every_checkpoint_is_damaged(project, out):
    for step in steps_saved(out):
        cut_the_arrays_short(out / "checkpoints" / str(step))
    assert "no checkpoint in" in refusal(project.config(out), out)


def test_a_newer_format_is_refused_and_not_taken_for_damage(project, out):
    file = out / "checkpoints" / "16" / "record" / "metadata"
    record = json.loads(file.read_text()) | {"version": 9, "novelty": 1}
    del record["crc32"]
    record["crc32"] = zlib.crc32(json.dumps(record, sort_keys=True).encode())
    file.write_text(json.dumps(record))
    assert "has format version 9" in refusal(project.config(out), out)


def test_a_harmless_change_is_allowed_and_shown(project, finished, out, caplog):
    train(project.config(out, {"eval.every": 100}))
    assert "eval.every: was 8, now 100" in caplog.text
    assert rows_of(out) == rows_of(finished)


def test_metrics_without_a_checkpoint_are_kept_aside(project, finished, tmp_path):
    out = rewound(finished, tmp_path / "run", 0)
    train(project.config(out))
    assert rows_of(out) == rows_of(finished)
    previous = (out / "metrics.previous.jsonl").read_text()
    assert previous == (finished / "metrics.jsonl").read_text()


def test_a_failed_save_is_noticed_unasked_and_costs_no_older_checkpoint(out, monkeypatch):
    def fail(*_):
        raise OSError("No space left on device")

    def wait_late(checkpointer, wait=ocp.AsyncCheckpointer.wait_until_finished):
        time.sleep(1)  # Orbax's own thread learns of the failure after the loop could have.
        wait(checkpointer)

    def poll():
        for _ in range(6000):
            checkpoints.check()
            time.sleep(0.01)

    monkeypatch.setattr(ocp.StandardCheckpointHandler, "finalize", fail)
    monkeypatch.setattr(ocp.AsyncCheckpointer, "wait_until_finished", wait_late)
    with contextlib.closing(Checkpoints(epath.Path(out), start=16, keep=1)) as checkpoints:
        checkpoints.save({"x": jnp.ones(2)}, Record(17, {}, None, None, {}))
        with pytest.raises(TrainError, match="No space left on device"):
            poll()
    assert steps_saved(out) == [8, 16]
