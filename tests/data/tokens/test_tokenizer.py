import json

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from muon_optax.data import DataError, Recipe, Source, StateError, load_tokenizer, token_batches
from tests.data.helpers import documents, joined, write
from tests.fake_hub import Fault


@pytest.fixture(scope="module")
def trained():
    """A small BPE tokenizer, saved as models often are: set to cut, pad and add a token."""
    inner = tokenizers.Tokenizer(tokenizers.models.BPE())
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=300, special_tokens=["<s>", "</s>", "<stop>"], initial_alphabet=alphabet
    )
    inner.train_from_iterator(documents(50), trainer)
    saved = tokenizers.Tokenizer.from_str(inner.to_str())
    saved.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", None, [("<s>", 0)])
    saved.enable_truncation(4)
    saved.enable_padding(length=99)
    return inner, saved.to_str()


@pytest.fixture
def file(trained, tmp_path):
    (tmp_path / "tokenizer.json").write_text(trained[1])
    return tmp_path / "tokenizer.json"


@pytest.fixture(scope="module")
def saved_bytes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bytes")
    load_tokenizer("bytes").save(folder)
    return load_tokenizer(folder)


@given(st.text())
def test_bytes_round_trip_and_read_the_same_once_saved(saved_bytes, text):
    text += "".join(map(chr, range(256))) + "<|endoftext|>"
    for tokenizer in (load_tokenizer("bytes"), saved_bytes):
        ids = tokenizer.encode(text).tolist()
        assert ids == list(text.encode())
        assert (tokenizer.vocab_size, tokenizer.eos_id, tokenizer.mask_id) == (258, 256, 257)
        assert tokenizer.decode([256, *ids, 257, 0xFF]) == text + "\ufffd"


def test_a_file_is_neither_cut_nor_padded_and_text_stays_text(trained, file):
    tokenizer, text = load_tokenizer(file), documents(9)[8]
    assert tokenizer.encode(text).tolist() == trained[0].encode(text).ids
    assert (tokenizer.vocab_size, tokenizer.eos_id, tokenizer.mask_id) == (300, 1, None)
    assert tokenizer.eos_id not in tokenizer.encode("a </s> b")
    assert tokenizer.decode(tokenizer.encode("a </s> b")) == "a </s> b"


def test_an_ordinary_token_with_a_special_name_does_not_end_documents(file):
    definition = json.loads(file.read_text())
    definition["model"]["vocab"]["<|endoftext|>"] = 300  # As in RoBERTa.
    file.write_text(json.dumps(definition))
    assert load_tokenizer(file).eos_id == 1


def test_the_config_names_the_end_token_and_saving_keeps_all(file, tmp_path):
    config = {"eos_token": {"content": "<stop>"}, "mask_token": None}
    file.with_name("tokenizer_config.json").write_text(json.dumps(config))
    tokenizer = load_tokenizer(file.parent)
    tokenizer.save(tmp_path / "copy")
    copy = load_tokenizer(tmp_path / "copy")
    assert tokenizer.eos_id == copy.eos_id == 2
    assert tokenizer.fingerprint == copy.fingerprint


def test_batches_hold_its_tokens_and_refuse_the_state_of_another(trained, file, tmp_path):
    sources = (Source(write(tmp_path / "a.txt", documents(20))),)
    data = Recipe(sources, sources, tokenizer=str(file), shuffle_window=0)
    options = {"batch_size": 2, "seq_len": 16, "evaluation": True}
    batches = iter(token_batches(data, **options))
    rows = joined(list(batches))
    expected = [id_ for text in documents(20) for id_ in [*trained[0].encode(text).ids, 1]]
    assert rows["targets"][rows["weights"] > 0].tolist() == expected
    as_bytes = token_batches(data, tokenizer=load_tokenizer("bytes"), **options)
    with pytest.raises(StateError, match="tokenizer was"):
        iter(as_bytes).set_state(batches.get_state())
    with pytest.raises(DataError, match="needs a mask token"):
        token_batches(data, objective="masked", **options)


def test_by_name_from_the_hub_and_then_offline(hub, trained, file, monkeypatch):
    (hub.root / "org/model").mkdir(parents=True)
    (hub.root / "org/model/tokenizer.json").write_text(trained[1])
    hub.commit("org/model")
    assert load_tokenizer("org/model").fingerprint == load_tokenizer(file).fingerprint
    with pytest.raises(DataError, match="Cannot load the tokenizer org/typo: it is missing"):
        load_tokenizer("org/typo")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert load_tokenizer("org/model").eos_id == 1
    with pytest.raises(DataError, match="cannot be reached"):
        load_tokenizer("org/other")


def test_a_mirrors_bare_404_means_no_config_and_a_refusal_does_not(hub, trained):
    (hub.root / "org/model").mkdir(parents=True)
    (hub.root / "org/model/tokenizer.json").write_text(trained[1])
    hub.commit("org/model")
    hub.faults += [Fault(status, match="tokenizer_config") for status in (403, 404)]
    with pytest.raises(DataError, match="HTTP 403"):
        load_tokenizer("org/model")
    assert load_tokenizer("org/model").eos_id == 1


def test_bad_tokenizers_are_named(hub, file, tmp_path):
    (tmp_path / "junk.json").write_text("{}")
    (tmp_path / "empty").mkdir()
    file.write_text(file.read_text().replace("</s>", "<other>"))
    for name, message in [
        (tmp_path / "missing.json", "does not exist"),
        (tmp_path / "junk.json", "is not a Hugging Face tokenizer"),
        (tmp_path / "empty", "has no tokenizer.json"),
        (file, "no end-of-document token"),
    ]:
        with pytest.raises(DataError, match=message):
            load_tokenizer(name)
