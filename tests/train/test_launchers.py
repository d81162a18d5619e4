"""The launchers, with scripts that run their commands here in place of `srun` and `gcloud`."""

import os
import re
import runpy
import shutil
import subprocess
import sys
import tomllib

import pytest

from tests.train.helpers import ROOT, wait_until

ARGUMENTS = ["--out", "gs://bucket/a run", "--set", 'x={"*" = "$(exit)"}']
TOKEN, ZONE = "not a real $(token)", "a-region-b"
TOOLS = {
    # It notes its arguments, its token, and the files that it would read.
    "muon-optax": """
        { printf "%s\\n" "$@" "$HF_TOKEN"
          cat "$(dirname "$2")/../recipe.toml" "my data/a.txt" || true
        } >"$HOME/partial" && mv "$HOME/partial" "$HOME/received" """,
    "srun": 'while [[ $1 == --* ]]; do shift; done; exec "$@"',
    # Each worker's home is a folder, and its environment is empty.
    "gcloud": """
        echo "$*" >>"$STUBS/gcloud.log"
        if [[ $5 == regional ]]; then [[ $6 == --region=a-region ]] || exit 1
        else [[ "$*" == *--zone=a-region-b* ]] || exit 2; fi
        on() { (cd "$STUBS/$1" && env -i HOME="$PWD" PATH="$STUBS/worker:/usr/bin:/bin" \\
            STUBS="$STUBS" bash -c "${2#--command=}"); }
        case "$2 $3 $4 $5" in
        "tpus tpu-vm describe "*) [[ $5 == vm ]];;
        "tpus tpu-vm scp "*) [[ $8 == --worker=all ]] &&
            for w in 0 1; do cp "$5" "$STUBS/$w/${6#vm:}"; done;;
        "tpus tpu-vm ssh vm") [[ $7 == --worker=all ]] && on 0 "$8" && on 1 "$8";;
        "instance-groups managed list-instances "[gr]*) printf "0\\n1\\n";;
        "scp "*) cp "$3" "$STUBS/${4/://}";;
        "ssh "*) on "$3" "$5";;
        *) exit 1;;
        esac""",
    # The image's Python can only fetch uv.
    "worker/python3": """
        [[ "$*" == "-m pip install "*" uv" ]] && install -D "$STUBS/uv" tools/bin/uv""",
    "uv": """
        if [[ $1 == venv ]]; then [[ "$*" == *"--python 3.12"* ]] && mkdir -p .venv/bin
        else [[ -f package/muon_optax/cli/train.py ]] && cp "$STUBS/muon-optax" .venv/bin; fi""",
}


@pytest.fixture
def launch(tmp_path):
    """Runs a launcher from a project that lies outside the repository."""
    stubs, project = tmp_path / "stubs", tmp_path / "project"
    for folder in ("stubs/worker", "stubs/0", "stubs/1", "project/my data", "else where/configs"):
        (tmp_path / folder).mkdir(parents=True)
    for name, script in TOOLS.items():
        (stubs / name).write_text(f"#!/bin/bash\n{script}\n")
        (stubs / name).chmod(0o755)
    (stubs / "python3").symlink_to(sys.executable)
    (tmp_path / "else where/configs/run.toml").write_text('data.recipe = "../recipe.toml"')
    (tmp_path / "else where/recipe.toml").write_text('train = [{path = "my data/*.txt"}]\n')
    (project / "my data/a.txt").write_text("a row\n")
    env = {"HOME": tmp_path, "PATH": f"{stubs}:{os.defpath}", "STUBS": stubs, "HF_TOKEN": TOKEN}

    def launch(script, *arguments, **more):
        command = [ROOT / "train" / script, *arguments, *ARGUMENTS]
        return subprocess.run(command, cwd=project, env=env | more, capture_output=True, text=True)

    return launch


def received(home):
    wait_until((home / "received").exists)
    return (home / "received").read_text().splitlines()


CONFIG = "../else where/configs/run.toml"
EXPECTED = ["train", CONFIG, *ARGUMENTS, "--distributed", TOKEN]
EXPECTED += ['train = [{path = "my data/*.txt"}]', "a row"]


def test_slurm_passes_everything_on(launch, tmp_path):
    assert launch("launch_slurm.sh", CONFIG, SLURM_CPUS_PER_TASK="1").returncode == 0
    assert received(tmp_path) == EXPECTED


@pytest.mark.parametrize("tpu", ["vm", "group", "regional"])
def test_every_tpu_worker_gets_the_arguments_the_files_and_the_token(launch, tmp_path, tpu):
    config = CONFIG if tpu == "vm" else tmp_path / "else where/configs/run.toml"
    result = launch("launch_tpu_pod.sh", tpu, ZONE, config)
    assert result.returncode == 0, result.stderr
    for worker in (tmp_path / "stubs/0", tmp_path / "stubs/1"):
        assert received(worker) == EXPECTED
        assert (worker / "muon-optax/secrets").stat().st_mode & 0o077 == 0
    assert "token" not in (tmp_path / "stubs/gcloud.log").read_text()


def test_files_named_by_flags_go_along_with_what_lies_beside_a_tokenizer(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    wanted = {"a=1.txt", "held.txt", "tokenizer.json", "chat_template.jinja"}
    for name in (*wanted, "other.txt"):
        (tmp_path / name).touch()
    pack = runpy.run_path(str(ROOT / "train/pack_files.py"))["main"]
    flags = ["--data", "a=1.txt", "--set=data.tokenizer=tokenizer.json", "--out", "other.txt"]
    pack(tmp_path / "job", [*flags, "--set", 'data.eval=[{path = "held.txt"}]'])
    assert {path.name for path in tmp_path.glob("job/files/**/*") if path.is_file()} == wanted
    with pytest.raises(SystemExit, match="make it relative"):
        pack(tmp_path / "job", ["--set", f'data.eval=[{{path = "{tmp_path}/h*.txt"}}]'])


def test_the_tpu_workers_install_only_extras_that_exist():
    extras = re.search(r"package\[(.*)\]", (ROOT / "train/launch_tpu_pod.sh").read_text())[1]
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert set(extras.split(",")) <= project["optional-dependencies"].keys()


def test_no_tpu_worker_starts_unless_all_can(launch, tmp_path):
    assert "neither a TPU VM nor" in launch("launch_tpu_pod.sh", "absent", ZONE, CONFIG).stderr
    shutil.copy("/bin/false", tmp_path / "stubs/1/muon-optax")  # A file where its folder would be.
    assert launch("launch_tpu_pod.sh", "group", ZONE, CONFIG).returncode != 0
    assert "start.sh" not in (tmp_path / "stubs/gcloud.log").read_text()
