"""States that released versions wrote must go on resuming to the same data.

A fixture is never regenerated: a new format version adds a file beside it.
"""

import json
from pathlib import Path

import grain
import pytest

from muon_optax.data import Recipe, Source, StateError, token_batches
from muon_optax.data.stream.state import VERSION
from tests.data.helpers import take

FIXTURES = Path(__file__).parents[1] / "fixtures"
CORPUS = str(FIXTURES / "corpus" / "*")


def batches():
    recipe = Recipe((Source(CORPUS),), shuffle_window=48, readers=2, holdout=0.1)
    return iter(token_batches(recipe, batch_size=2, seq_len=8, seed=1, objective="masked"))


def mixture(evaluation=False):
    sources = (Source(CORPUS, weight=0.7), Source(CORPUS, exclude=("a.txt",), weight=0.3))
    recipe = Recipe(sources, shuffle_window=24, readers=1, holdout=0.4)
    return iter(token_batches(recipe, batch_size=2, seq_len=4, evaluation=evaluation))


BATCHES = {"token_batches": batches, "mixture": mixture, "evaluation": lambda: mixture(True)}


@pytest.fixture(params=sorted(FIXTURES.glob("states-v*.json")), ids=lambda path: path.stem)
def stored(request):
    return json.loads(request.param.read_text())


@pytest.mark.parametrize("name", BATCHES)
def test_token_batches(stored, name):
    iterator, saved = BATCHES[name](), stored[name]
    iterator.set_state(saved["state"])
    assert [next(iterator)["inputs"].tolist() for _ in saved["next"]] == saved["next"]


def current_state(name):
    return json.loads((FIXTURES / f"states-v{VERSION}.json").read_text())[name]["state"]


@pytest.mark.parametrize("name", BATCHES)
def test_the_installed_grain_still_writes_the_stored_state(name):
    """If not, raise the format version, and translate the older states in ``set_state``."""
    iterator, state = BATCHES[name](), current_state(name)
    take(iterator, state["step"])
    assert iterator.get_state() == state | {"grain": grain.__version__}


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ('"next_index_in_buffer"', '"index_in_buffer"'),
        ('"stop": false', '"stop": false, "offset": 3'),
        (', "elements_from_buffer_after_checkpoint": 1', ""),
        ('"pairs": [7, 9]', '"pairs": [7, 9, 1]'),
        ('"counter": 6', '"counter": [6]'),
    ],
)
def test_the_layout_of_another_grain_is_refused_at_once(ours, theirs):
    state = json.loads(json.dumps(current_state("token_batches")).replace(ours, theirs))
    with pytest.raises(StateError, match=r"out differently: its .* install grain==0\.1\.0"):
        batches().set_state(state | {"grain": "0.1.0"})
    with pytest.raises(StateError, match="is damaged: its "):
        batches().set_state(state | {"grain": grain.__version__})
