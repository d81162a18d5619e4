"""States that released versions wrote must go on resuming to the same data.

A fixture is never regenerated: a new format version adds a file beside it.
"""

import json
from pathlib import Path

import pytest

from muon_optax.data import HFDataLoader, HFStream

FIXTURES = Path(__file__).parent / "fixtures"
CORPUS = str(FIXTURES / "corpus" / "*")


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
