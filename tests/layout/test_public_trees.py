"""The trees of public models are read with no layout, against labels from their own sources."""

import warnings

import pytest
from flax import traverse_util

import muon_optax as mx
from tests.layout.helpers import blocks, matrices, model, shapes, trees

# The trees of the survey that are refused, and those with a leaf that is not read as labelled.
REFUSED = ["hf_funnel", "hf_zamba", "maxtext_granite-3.0-1b-a400m"]
MISREAD = [
    # A bare matrix of hyper-connections, with no bias to show which way it lies.
    *["hf_deepseek_v4", "hf_glm5_next", "hf_hy_v4", "hf_hy_v4_vl"],
    # A hidden matrix that is taken for a first or a last layer, and goes to Adam.
    *["diffusers_DiTTransformer2DModel", "hf_apertus1p5", "hf_cohere_asr_v2", "hf_qwen3_asr"],
    *["hf_video_llama_3", "maxtext_deepseek4-tiny", "maxtext_hy4-preview"],
    # A classifier whose outputs feed a later layer.
    *["hf_granite_speech", "hf_granite_speech_plus"],
]


def misread(tree, params, layout=None):
    """The leaves whose routes are not as labelled. Axes of size 1 may count as anything."""
    with warnings.catch_warnings(action="error"):
        found = blocks(params, layout)
    wrong = {}
    for path, (shape, label) in tree.items():
        letters = "-"
        if b := found.get(path):
            sides = dict.fromkeys(b.in_axes, "i") | dict.fromkeys(b.out_axes, "o")
            letters = "".join(sides.get(a, "s") if n > 1 else "1" for a, n in enumerate(shape))
        if label != "?" and letters not in label.split("|"):
            wrong[path] = letters
    return wrong


@pytest.mark.parametrize("name", trees("models.txt"))
def test_a_model_is_right_with_no_layout_flat_or_nested(name):
    tree, params = trees("models.txt")[name], model(name)
    assert misread(tree, params) == {}
    assert misread(tree, traverse_util.unflatten_dict(params, sep="/")) == {}


@pytest.mark.parametrize("every", [10, pytest.param(1, marks=pytest.mark.long)])
def test_the_survey_has_only_the_known_misses(every):
    verdicts, survey = {}, trees("survey.txt.xz")
    for name in {*list(survey)[::every], *REFUSED, *MISREAD}:
        try:
            if misread(survey[name], model(name)):
                verdicts[name] = "wrong"
        except ValueError as error:
            verdicts[name] = "error" if "do not settle" in str(error) else str(error)
    assert verdicts == dict.fromkeys(REFUSED, "error") | dict.fromkeys(MISREAD, "wrong")


@pytest.mark.parametrize("name", ["maxtext_llama3_8b", "gemma3_1b", "hf_qwen3_moe", "hf_gpt2"])
def test_a_model_is_right_when_a_mask_hides_all_but_its_matrices(name):
    tree = {path: leaf for path, leaf in trees("models.txt")[name].items() if leaf[1] != "-"}
    params = shapes({path: shape for path, (shape, _) in tree.items()})
    assert misread(tree, params) == {}


@pytest.mark.parametrize("outputs_first", [False, True])
def test_two_layers_that_halve_their_input_are_no_fused_gate(outputs_first):
    key, order = ("weight", -1) if outputs_first else ("kernel", 1)
    params = shapes({f"fc1/{key}": (64, 96)[::order], f"fc2/{key}": (96, 32)[::order]})
    assert list(matrices(params).values()) == [(1, 64, 96), (1, 96, 32)]


def test_what_is_no_hidden_matrix_has_its_decay():
    mask = mx.decay_mask(None)(model("hf_ctrl") | model("bonsai_resnet"))
    assert (mask["transformer.w.weight"], mask["fc/kernel"]) == (False, True)
    mask = mx.decay_mask(None)(model("maxtext_gpt-oss-20b"))
    assert {on for path, on in mask.items() if path.endswith(("sinks", "bias"))} == {False}


QUERY = "params/decoder/layers/self_attention/query/kernel"


@pytest.mark.parametrize("rule", [mx.Matrix(), mx.Matrix(1, (2, 3)), mx.Matrix((0, 1, 2), 3)])
def test_an_implausible_rule_is_followed_with_a_warning_that_shows_the_right_one(rule):
    with pytest.warns(UserWarning, match=r"(?s)implausible.*query.*gives 32 of 4096×4096"):
        found = blocks(model("maxtext_llama3_8b"), {QUERY: rule})
    assert found[QUERY].summary() != "32 of 4096×4096"


def test_an_implausible_rule_is_seen_without_the_rest_of_its_model():
    with pytest.warns(UserWarning, match="131072 of 32×128"):
        matrices(shapes(mix=(4096, 32, 32, 128)), {"mix": mx.Matrix()})


@pytest.mark.filterwarnings("error")
def test_a_block_a_head_is_a_choice_and_no_mistake():
    found = matrices(model("maxtext_llama3_8b"), {QUERY: mx.Matrix(0, 3)})
    assert found[QUERY] == (32 * 32, 4096, 128)
