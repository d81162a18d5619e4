"""Real processes: killed, signalled, out of disk, and two at a time."""

import os
import random
import signal
import socket
import time

import numpy as np
import pytest

from muon_optax.cli import main
from muon_optax.train import train
from muon_optax.train.reporting.reporter import Reporter
from tests.fake_hub import Fault, Hub
from tests.train.helpers import (
    STEPS,
    column,
    rewound,
    rows_of,
    steps_logged,
    steps_saved,
    wait_until,
)

# Saving all the time makes the tiny run slow enough to be caught, and mostly mid-save.
SAVE_ALWAYS = ("--checkpoint-every", 1)


@pytest.mark.parametrize("kills", [1, pytest.param(12, marks=pytest.mark.long)])
def test_sigkill_at_any_moment_loses_nothing(project, finished, start, tmp_path, kills):
    rng = random.Random(kills)
    out, steps, mid_save = tmp_path / "run", max(12 * kills, STEPS), 0

    def is_saving():
        return any(out.glob("checkpoints/*tmp*"))

    for kill in range(kills):
        reached, began = steps_logged(out), time.monotonic()
        process = start(project.arguments(out, "--steps", steps, *SAVE_ALWAYS), cached=True)
        if kill == 0:  # Certainly in the middle of a save.
            wait_until(lambda: steps_saved(out) and is_saving(), process)
            start_up = time.monotonic() - began
        elif kill % 4 == 3:  # While it loads and restores.
            time.sleep(rng.uniform(0.3, 1) * start_up)
        else:
            target = reached + rng.randint(1, 6)
            wait_until(lambda target=target: steps_logged(out) >= target, process)
            time.sleep(rng.uniform(0, 0.3))
        process.kill()
        assert process.wait() == -signal.SIGKILL
        assert "damaged" not in process.log.read_text()
        mid_save += is_saving()
    print(f"{mid_save} of {kills} kills left an unfinished save")
    train(project.config(out, {"steps": steps}))
    if steps != STEPS:
        train(project.config(finished := tmp_path / "undisturbed", {"steps": steps}))
    assert rows_of(out) == rows_of(finished)
    assert not is_saving()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_saves_and_exits(project, finished, tmp_path, monkeypatch, caplog, number):
    out, add = tmp_path / "run", Reporter.add

    def add_and_signal(reporter, row):
        add(reporter, row)
        if row["step"] == 11:
            os.kill(os.getpid(), number)

    monkeypatch.setattr(Reporter, "add", add_and_signal)
    assert main(project.arguments(out)) == 128 + number
    assert (steps_saved(out), steps_logged(out)) == ([8, 11], 11)
    assert caplog.text.count(f"{number.name}: stopped at step 11") == 1
    train(project.config(out))
    assert rows_of(out) == rows_of(finished)


def test_a_full_disk_stops_the_run_and_damages_nothing(project, finished, start, tmp_path):
    out = rewound(finished, tmp_path / "run", 8)
    # No file may grow past 30 kB, which the logs stay under and a checkpoint does not.
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))"
    arguments = project.arguments(out, "--set", "checkpoint.keep=1")
    process = start(arguments, prelude=limit, cached=True)
    assert process.wait() == 1
    assert "error: cannot write a checkpoint" in process.log.read_text()
    assert "File too large" in process.log.read_text()
    assert "Traceback" not in process.log.read_text()
    assert steps_saved(out) == [8]
    train(project.config(out))
    assert rows_of(out) == rows_of(finished)


@pytest.mark.parametrize("killed", [False, pytest.param(True, marks=pytest.mark.long)])
def test_two_hosts_on_a_faulty_hub_follow_one(project, finished, start, tmp_path, killed):
    out = tmp_path / "run"

    def start_hosts():
        hub.faults += [Fault(kind, skip=1) for kind in (503, "reset", "truncate", 429)]
        flags = [*SAVE_ALWAYS, "--mesh", "fsdp=2", "--hosts", 2]
        with socket.create_server(("127.0.0.1", 0)) as free:
            flags += ["--coordinator", f"127.0.0.1:{free.getsockname()[1]}"]
        env = hub.environment() | {"JAX_NUM_CPU_DEVICES": "1"}
        env["JAX_ENABLE_COMPILATION_CACHE"] = "0"  # See docs/pod.md.
        return [
            start(project.arguments(out, *flags, "--host-id", i, data="org/words"), **env)
            for i in range(2)
        ]

    with Hub(project.hub_root).in_place() as hub:
        newest = 0
        if killed:  # One host dies. The other fails or hangs, until the scheduler ends it too.
            first, second = start_hosts()
            wait_until(lambda: len(steps_saved(out)) >= 3 and steps_logged(out) >= 5, first, second)
            for process in (second, first):
                process.kill()
                process.wait()
            newest = steps_saved(out)[-1]  # Only the second host's part of it is damaged.
            files = (out / "checkpoints" / str(newest)).glob("state/ocdbt.process_1/d/*")
            max(files, key=lambda path: path.stat().st_size).write_bytes(b"cut")

        first, second = start_hosts()
        wait_until(lambda: steps_logged(out) >= newest + 3, first, second)
        second.terminate()  # The first is not signalled.
        assert [first.wait(), second.wait()] == [128 + signal.SIGTERM] * 2
        assert (f"resuming from step {newest - 1}" in first.log.read_text()) == killed
        assert steps_saved(out)[-1] == steps_logged(out) < STEPS

        train(project.config(out, data="org/words"))  # One host finishes what two began.

    assert {fault for *_, fault in hub.log} >= {503, "reset", "truncate", 429}
    assert column(out, "step") == column(finished, "step")
    assert column(out, "targets") == column(finished, "targets")
    for name in ("loss", "eval_loss"):
        np.testing.assert_allclose(column(out, name), column(finished, name), rtol=1e-4)
