"""What the customary names of parameters say about them."""

import re

from muon_optax._common.paths import last, parent

_GENERIC = {"kernel", "weight", "weights", "w"}
_VECTOR = {"bias", "biases", "scale", "gamma", "beta", "gain", "offset"}
_NORM = {"ln", "bn", "gn"}
_LINEAR = {"proj", "projection", "linear", "dense", "fc", "modulation"}
_PROJECTION = _LINEAR | {"mlp", "ffn"}
_EMBEDDING = {"emb", "embs", "embed", "embeds", "embedding", "embeddings", "embedder"}
_EMBEDDING |= {"wte", "wpe", "posemb", "posembed", "table", "codebook"}
_LEARNED_TOKEN = {"cls_token", "cls", "mask_token", "dist_token", "register_tokens"}
_POSITION = {"wpe", "pos", "position", "positional", "positions", "type", "segment", "rel"}
_HEAD = {"lm_head", "head", "logits", "logits_dense", "to_logits", "classifier", "readout"}
_HEAD |= {"unembed", "unembedding", "embed_out", "seq_relationship"}
# Inside a block these are hidden projections; directly on the model, the head.
_TOP_LEVEL_HEAD = {"output", "output_layer", "output_projection", "proj_out", "score"}
_TOP_LEVEL_HEAD |= {"output_dense", "qa_outputs"}
_LAST_OF_HEAD = {"decoder", "out", "out_proj", "output"}
_BLOCK = {"layer", "layers", "block", "blocks", "h", "mlp", "ffn", "ff", "moe", "expert", "experts"}
_BLOCK |= {"attn", "attention", "qkv", "query", "key", "value", "up", "down", "gate", "hidden"}
_STACK = {"layers", "blocks", "experts", "scan", "scanned", "stack", "stacked", "vmap"}


def words(name: str) -> list[str]:
    """`"LayerNorm_0"` gives `["layer", "norm"]`."""
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


def is_kernel(path: str) -> bool:
    """Whether the leaf has one of the usual names for a layer's main weight."""
    return last(path) in _GENERIC


def is_leaf_name(path: str) -> bool:
    """Whether the last key is one that customarily names an array, and not a module."""
    return last(path) in _GENERIC | _VECTOR | {"embedding"}


def _owner(path: str) -> str:
    """The path whose last key says what a leaf is: `a/lm_head` for `a/lm_head/kernel`."""
    while parent(path) and (is_kernel(path) or last(path).isdigit()):
        path = parent(path)
    return path


def bias_names(path: str) -> list[str]:
    """What a kernel's bias may be called: `b_q` for `w_q`, `in_bias` for `in_weight`."""
    if is_kernel(path):
        return ["bias", "biases", "b"]
    name = last(path)
    return [re.sub("kernel|weight", "bias", name), re.sub("^[wW]|(?<=_)[wW]$", "b", name)]


def is_vector(path: str) -> bool:
    """Whether the leaf is a bias or a norm's scale, however many axes it has."""
    if _VECTOR.intersection(words(last(path))[-1:]) or last(path) == "A_log":  # Mamba's rates.
        return True
    if last(path) == "kernel":
        return False
    owner = _owner(parent(path) if last(path) in ("g", "b") else path)
    for word in reversed(words(last(owner))):  # `proj_norm` is a norm, and `norm_proj` is not.
        if word in _LINEAR:
            return False
        if word.endswith("norm") or word in _NORM or word == "bias":
            return True
    return False


def is_head(path: str) -> bool:
    """Whether the leaf, or the module, is an output head."""
    owner = _owner(path)
    name = "_".join(words(last(owner)))
    if name in _HEAD or (parent(owner) in ("", "params") and name in _TOP_LEVEL_HEAD):
        return True
    if is_in_block(parent(owner)):
        return False
    if name in _LAST_OF_HEAD and parent(owner):
        return is_head(parent(owner))
    return name.endswith("_head") and not name.endswith(("multi_head", "per_head"))


def is_embedding(path: str) -> bool:
    """Whether the leaf, or the module, is an embedding of tokens, positions or patches."""
    if path in ("shared.weight", "model.shared.weight"):  # T5's and BART's.
        return True
    name = set(words(last(_owner(path))))
    encodes_positions = name & _POSITION and name & {"enc", "encoding", "encodings"}
    return bool(encodes_positions or name & _EMBEDDING) and not name & _PROJECTION


def is_learned_token(path: str) -> bool:
    """Whether the leaf holds tokens that are added to every sequence."""
    return last(_owner(path)) in _LEARNED_TOKEN


def is_positional(path: str) -> bool:
    """Whether an embedding's rows are something other than a vocabulary."""
    return bool(_POSITION.intersection(words(path)))


def is_in_block(path: str) -> bool:
    """Whether the path leads into attention, an MLP or a layer, and so not to the head."""
    return bool(_BLOCK.intersection(words(path)))


def is_convolution(path: str) -> bool:
    """Whether the leaf belongs to a module named as a convolution."""
    return any(
        word.endswith(("conv", "convs", "convolution")) for word in words(last(_owner(path)))
    )


def is_stack(name: str) -> bool:
    """Whether a key names many layers or experts, not one of them."""
    return bool(_STACK.intersection(words(name))) and not re.search(r"s_?\d+$", name)


def suggests_outputs_first(path: str) -> bool:
    """Whether the leaf has a name under which Equinox and PyTorch keep an `[out, in]`."""
    return bool(re.fullmatch(r"weight(_.*)?|.*_proj_weight", last(path)))
