"""States that released versions wrote must go on resuming to the same data.

A fixture is never regenerated: a new format version adds a file beside it.
"""

import json
from pathlib import Path

import pytest

from muon_optax.data import HFDataLoader, HFStream
from tests.data.helpers import take, texts_of, through_json

FIXTURES = Path(__file__).parent / "fixtures"
CORPUS = str(FIXTURES / "corpus" / "*")
CHOICES = json.loads((FIXTURES / "choices-v1.json").read_text())


def stream():
    return iter(HFStream(CORPUS, seed=1, epochs=None))


def loader():
    return HFDataLoader([{}] * 9, batch_size=2, seed=1, automatic_reshuffle=True)


@pytest.fixture(params=sorted(FIXTURES.glob("states-v*.json")), ids=lambda path: path.stem)
def stored(request):
    return json.loads(request.param.read_text())


def test_stream(stored):
    rows, saved = stream(), stored["stream"]
    rows.set_state(saved["state"])
    assert [next(rows)["text"] for _ in saved["next"]] == saved["next"]


def test_loader(stored):
    prompts, saved = loader(), stored["loader"]
    prompts.load_state_dict(saved["state"])
    assert [next(prompts)["prompt_id"] for _ in saved["next"]] == saved["next"]


@pytest.mark.parametrize("where", ["disk", "hub"])
@pytest.mark.parametrize("name", CHOICES)
def test_a_run_keeps_its_files_where_a_new_one_would_choose_others(hub, caplog, name, where):
    case, folder = CHOICES[name], hub.root / "org/set"
    for file, text in case["files"].items():
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        (folder / file).write_text(text)
    hub.commit("org/set")
    path = folder if where == "disk" else "org/set"
    rows, again = (iter(HFStream(path, seed=1, epochs=2, **case["options"])) for _ in range(2))
    rows.set_state(case[where]["state"])
    seen = take(rows, 2)
    again.set_state(through_json(rows.get_state()))
    assert texts_of([*seen, *again]) == case[where]["next"]
    assert "goes on with the files that it began with" in caplog.text
