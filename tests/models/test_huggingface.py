"""Import and export, against `transformers`."""

import dataclasses
import json

import jax
import numpy as np
import pytest
import safetensors.numpy

from muon_optax.models import (
    LoRAConfig,
    RopeScaling,
    export_llama,
    export_pretrained,
    generate,
    load_llama,
    load_pretrained,
)
from muon_optax.models.huggingface import read_config
from tests.fake_hub import Fault, Hub
from tests.models.helpers import CONFIGS, MHA, make_model, weights_of

pytestmark = pytest.mark.usefixtures("quick_compiles")

TOKENS = np.random.default_rng(0).integers(0, 40, (2, 24))
# With a context of 16, the four frequencies of a head fall on both sides of the blend and in it.
LLAMA3 = RopeScaling(4.0, 0.1, 1.0, 16)


def our_logits(model):
    return jax.jit(lambda model: model(TOKENS))(model)


def their_logits(model):
    return model(pytest.importorskip("torch").tensor(TOKENS)).logits.detach().numpy()


@pytest.fixture
def exported(tmp_path):
    export_llama(make_model(MHA), tmp_path)
    return tmp_path


def edit(file, change):
    file.write_text(json.dumps(json.loads(file.read_text()) | change))


def load_theirs(folder):
    transformers = pytest.importorskip("transformers")
    theirs, info = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True, dtype="float32"
    )
    assert not any(info.values())
    return theirs


SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 40}
GQA = {"intermediate_size": 24, "num_key_value_heads": 2}
THEIRS = {
    "llama": GQA | {"tie_word_embeddings": True, "rope_theta": 500.0},
    "llama-3": {
        "intermediate_size": 24,
        "head_dim": 8,
        "rope_scaling": {"rope_type": "llama3", **dataclasses.asdict(LLAMA3)},
    },
    "mistral": GQA | {"sliding_window": 5},
    "qwen2": GQA | {"tie_word_embeddings": True, "sliding_window": 5},  # Not switched on.
    "qwen3": GQA
    | {"head_dim": 8, "use_sliding_window": True, "sliding_window": 7, "max_window_layers": 0},
    "gpt2": {"n_positions": 32},
}


def save_theirs(name, folder):
    """A model of `transformers` with random weights, in several files of bf16."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    tokens = {"bos_token_id": 3, "eos_token_id": [4, 5], "pad_token_id": 6}
    config = transformers.AutoConfig.for_model(
        name.split("-")[0], **SIZES, **tokens, **THEIRS[name]
    )
    theirs = transformers.AutoModelForCausalLM.from_config(config).eval()
    generator = torch.Generator().manual_seed(0)
    for weight in theirs.parameters():
        weight.data = torch.randn(weight.shape, generator=generator).mul(0.5).bfloat16()
    theirs.generation_config.repetition_penalty = 1.3
    theirs.save_pretrained(folder, max_shard_size=4000)
    assert len(list(folder.glob("*.safetensors"))) > 1
    return theirs.float()


@pytest.mark.parametrize("name", THEIRS)
def test_a_family_is_imported_and_exported_faithfully(name, tmp_path):
    source = tmp_path / "source"
    expected = their_logits(save_theirs(name, source))
    model = load_pretrained(source)
    np.testing.assert_allclose(our_logits(model), expected, atol=1e-4)

    export_pretrained(model, tmp_path / "known", origin=source)
    export_pretrained(model, tmp_path / "alone")
    before, known, alone = (load_theirs(tmp_path / x) for x in ("source", "known", "alone"))
    for theirs in (known, alone):
        assert type(theirs) is type(before)
        np.testing.assert_allclose(their_logits(theirs), expected, atol=1e-5)
    assert known.generation_config == before.generation_config
    for key in ("bos_token_id", "eos_token_id", "pad_token_id", "max_position_embeddings"):
        assert getattr(known.config, key) == getattr(before.config, key)


@pytest.mark.parametrize(
    "config",
    [
        dataclasses.replace(CONFIGS["gqa_tied"], lora=LoRAConfig(rank=2, alpha=3.0)),
        dataclasses.replace(MHA, biases="all", norm="layer", mlp="gelu", learned_positions=24),
    ],
    ids=["adapters", "gpt2_untied"],
)
def test_transformers_computes_our_logits_from_an_export(config, tmp_path):
    model = make_model(config)
    export_pretrained(model, tmp_path)
    np.testing.assert_allclose(their_logits(load_theirs(tmp_path)), our_logits(model), atol=1e-4)


def test_an_export_keeps_its_origins_family_but_not_its_stale_settings(tmp_path):
    save_theirs("mistral", tmp_path / "source")
    edit(tmp_path / "source" / "config.json", {"sliding_window": None})  # Now it could be a Llama.
    config = dataclasses.replace(read_config(tmp_path / "source"), rope_theta=77.0)
    export_pretrained(make_model(config), tmp_path / "out", origin=tmp_path / "source")
    theirs = load_theirs(tmp_path / "out").config
    assert (theirs.model_type, theirs.rope_parameters["rope_theta"]) == ("mistral", 77.0)


@pytest.mark.parametrize("stored", ["different", "equal", "head_only"])
def test_a_tied_models_stored_head_is_taken_as_transformers_takes_it(stored, exported):
    file, embedding = exported / "model.safetensors", "model.embed_tokens.weight"
    tensors = safetensors.numpy.load_file(file)
    if stored == "equal":
        tensors[embedding] = tensors["lm_head.weight"].copy()
    elif stored == "head_only":
        del tensors[embedding]
    safetensors.numpy.save_file(tensors, file, metadata={"format": "pt"})
    edit(exported / "config.json", {"tie_word_embeddings": True})
    model = load_llama(exported)
    assert model.config.tie_embeddings == (stored != "different")
    np.testing.assert_allclose(our_logits(model), their_logits(load_theirs(exported)), atol=1e-4)


def test_gpt2s_first_files_have_no_prefix_and_hold_masks(tmp_path):
    model = make_model(
        dataclasses.replace(MHA, biases="all", norm="layer", mlp="gelu", learned_positions=24)
    )
    export_pretrained(model, tmp_path)
    tensors = safetensors.numpy.load_file(tmp_path / "model.safetensors")
    tensors = {name.removeprefix("transformer."): x for name, x in tensors.items()}
    tensors["h.0.attn.bias"] = np.tri(24, dtype=np.float32)
    safetensors.numpy.save_file(tensors, tmp_path / "model.safetensors")
    loaded = weights_of(load_pretrained(tmp_path))
    jax.tree.map(np.testing.assert_array_equal, loaded, weights_of(model))


@pytest.mark.long
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"])
def test_a_real_checkpoint_gives_their_logits_and_their_greedy_text(name, tmp_path):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    text = "The quick brown fox jumps over the lazy dog, and then it runs into the"
    tokens = transformers.AutoTokenizer.from_pretrained(name)(text)["input_ids"]
    theirs = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    expected = theirs(torch.tensor([tokens])).logits.detach().numpy()
    model = load_pretrained(name)
    logits = jax.jit(lambda model: model(np.array([tokens])))(model)
    print(f"{name}: logits within {np.abs(logits - expected).max():.1e}")
    np.testing.assert_allclose(logits, expected, atol=1e-3)

    export_pretrained(model, tmp_path, origin=name)
    greedy = load_theirs(tmp_path).generate(torch.tensor([tokens]), max_new_tokens=12)
    added = generate(model, tokens, max_tokens=12, context=64, temperature=0)
    assert tokens + added == greedy[0].tolist()


def test_a_hub_model_is_fetched_by_its_index_and_then_works_offline(tmp_path, monkeypatch):
    folder = tmp_path / "hub" / "org" / "model"
    expected = their_logits(save_theirs("qwen2", folder))
    (folder / "generation_config.json").unlink()
    (folder / "model-of-last-year.safetensors").write_bytes(b"The index does not name it.")
    with Hub(tmp_path / "hub").in_place() as hub:
        hub.faults.append(Fault(403, match="model.safetensors$"))
        with pytest.raises(FileNotFoundError, match=r"fetching its model\.safetensors"):
            load_pretrained("org/model")
        np.testing.assert_allclose(our_logits(load_pretrained("org/model")), expected, atol=1e-4)
        with pytest.raises(FileNotFoundError, match="org/other is not a folder"):
            load_pretrained("org/other")
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        export_pretrained(load_pretrained("org/model"), tmp_path / "out", origin="org/model")


def test_a_round_trip_is_exact(exported):
    loaded = weights_of(load_llama(exported))
    jax.tree.map(np.testing.assert_array_equal, loaded, weights_of(make_model(MHA)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gemma"}, "model_type is 'gemma', and only llama, mistral"),
        ({"model_type": "qwen2"}, r"model_type is 'qwen2', but no .* holds .*q_proj\.bias"),
        (
            {"model_type": "qwen3", "use_sliding_window": True, "max_window_layers": 1},
            "in only some of the layers",
        ),
        ({"model_type": "gpt2", "activation_function": "relu"}, "activation_function is 'relu'"),
        ({"quantization_config": {"bits": 4}}, "is quantized"),
        ({"attention_bias": True}, "attention_bias is True"),
        ({"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ({"rope_scaling": {"type": "yarn"}}, "'yarn' is not supported"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "lacks 'factor'"),
        ({"intermediate_size": 32}, r"down/kernel has shape \(2, 24, 16\)"),
        ({"num_hidden_layers": 3}, "holds model.layers.2"),
        ({"num_hidden_layers": 1}, "no place for: model.layers.1"),
    ],
)
def test_a_model_that_we_would_get_wrong_is_refused(exported, change, message):
    edit(exported / "config.json", change)
    with pytest.raises(ValueError, match=message):
        load_llama(exported)


def test_damaged_or_doubled_weights_are_refused(exported):
    file = exported / "model.safetensors"
    stale = exported / "model-00001-of-00001.safetensors"
    safetensors.numpy.save_file({"model.norm.weight": np.ones(16, np.float32)}, stale)
    with pytest.raises(ValueError, match=r"repeats model\.norm\.weight"):
        load_llama(exported)
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(ValueError, match=r"model\.safetensors is damaged"):
        load_llama(exported)


def test_export_refuses_other_architectures_and_used_folders(exported):
    for name in ("encoder", "mla"):
        with pytest.raises(ValueError, match="Llama architecture"):
            export_llama(make_model(CONFIGS[name]), exported / name)
    with pytest.raises(ValueError, match="Llama architecture in qk_norm"):
        export_llama(make_model(dataclasses.replace(MHA, qk_norm=True)), exported / "qwen3")
    hybrid = dataclasses.replace(MHA, qk_norm=True, biases="qkv")
    with pytest.raises(ValueError, match=r"none of Hugging Face's .* in biases, qk_norm"):
        export_pretrained(make_model(hybrid), exported / "hybrid")
    with pytest.raises(FileExistsError, match="already holds a model"):
        export_llama(make_model(MHA), exported)
