"""What a model is made of."""

import dataclasses
from typing import Literal

import numpy as np

from muon_optax._common.checks import NonNegativeFloat, PositiveFloat, PositiveInt, check_fields

AttentionName = Literal["auto", "plain", "blockwise", "splash", "cudnn"]

# These say how a model is computed, not what it is, so they may change under the same weights.
COMPUTE_FIELDS = ("dtype", "remat", "attention")


@dataclasses.dataclass(frozen=True)
class MLAConfig:
    """Multi-head latent attention, as in DeepSeek-V2 and GLM-5.

    Attributes:
        q_rank: Width of the latent that queries are made from.
        kv_rank: Width of the latent that keys and values are made from.
        nope: A head's query and key features that carry no position.
        rope: A head's rotated features. All heads share the rotated key.
        v: A head's value features.
    """

    q_rank: PositiveInt = 64
    kv_rank: PositiveInt = 32
    nope: PositiveInt = 32
    rope: PositiveInt = 16
    v: PositiveInt = 32

    def __post_init__(self) -> None:
        check_fields(self)
        if self.rope % 2:
            raise ValueError(f"rope must be even, since RoPE rotates pairs, not {self.rope}")


@dataclasses.dataclass(frozen=True)
class MoEConfig:
    """A mixture of experts in place of every feed-forward layer.

    Attributes:
        experts: How many there are, each as wide as the model's `hidden`.
        top_k: How many each token is sent to.
        capacity_factor: How many times its even share of a sequence an expert accepts. Later
            tokens skip a full expert. From `experts / top_k` up, none ever does.
        balance_weight: Weight of the load-balancing loss.
    """

    experts: PositiveInt = 8
    top_k: PositiveInt = 2
    capacity_factor: PositiveFloat = 2.0
    balance_weight: NonNegativeFloat = 0.01

    def __post_init__(self) -> None:
        check_fields(self)
        if self.top_k > self.experts:
            raise ValueError(f"top_k ({self.top_k}) cannot exceed experts ({self.experts})")


@dataclasses.dataclass(frozen=True)
class RopeScaling:
    """Llama 3's stretch of the slow RoPE frequencies, under Hugging Face's field names.

    Attributes:
        factor: What the slow frequencies are divided by.
        low_freq_factor: A pair that turns fewer times than this in the original context is slow.
        high_freq_factor: One that turns more often is left alone. Those between are blended.
        original_max_position_embeddings: That context's length.
    """

    factor: PositiveFloat = 8.0
    low_freq_factor: PositiveFloat = 1.0
    high_freq_factor: PositiveFloat = 4.0
    original_max_position_embeddings: PositiveInt = 8192

    def __post_init__(self) -> None:
        check_fields(self)
        if not self.high_freq_factor > self.low_freq_factor:
            raise ValueError("high_freq_factor must exceed low_freq_factor")


@dataclasses.dataclass(frozen=True)
class LoRAConfig:
    """Low-rank adapters (arXiv 2106.09685): `x @ W` becomes `x @ W + alpha / rank * x @ A @ B`.

    A and B are the weights `lora_a` and `lora_b` beside each `kernel`, of type `nnx.LoRAParam`.
    B starts at zero, so the model starts as it was.

    Attributes:
        rank: The inner size of each adapter.
        alpha: Scales the adapters, by `alpha / rank`.
        targets: Which of `ModelConfig.projections` get one, such as `("qkv", "out")`; by default
            all. Q, K and V are one projection, so they share an A.
    """

    rank: PositiveInt = 16
    alpha: PositiveFloat = 16.0
    targets: tuple[str, ...] | None = None

    def __post_init__(self) -> None:
        check_fields(self)
        if self.targets == ():
            raise ValueError("targets is empty: name some projections, or leave it unset for all")


@dataclasses.dataclass(frozen=True)
class ModelConfig:
    """A pre-norm transformer: by default Llama's, with RMSNorm, RoPE and SwiGLU, and no biases.

    Attributes:
        kind: A "decoder" attends to earlier tokens; an "encoder" attends both ways.
        vocab_size: Rows of the embedding. The trainer takes it from the tokenizer if unset.
        width: Features of the residual stream.
        layers: Transformer blocks.
        heads: Query heads.
        kv_heads: Key and value heads. Fewer than `heads` is GQA; unset is MHA.
        head_dim: Features a head; `width / heads` if unset.
        hidden: Features of the feed-forward layer, or of each expert.
        mla: If set, latent attention replaces MHA or GQA.
        moe: If set, experts replace the feed-forward layers.
        tie_embeddings: Whether the embedding is also the output head.
        rope_theta: Base of the RoPE frequencies.
        rope_scaling: If set, Llama 3's long-context frequencies.
        norm_eps: The norms' epsilon.
        dtype: What products are computed in. Softmax, norms and logits stay float32.
        remat: What the backward pass recomputes instead of storing. True is each whole block,
            which saves the most memory, and on a CPU time as well. "attention" stores attention's
            output, "products" also every projection's, and False stores everything.
        attention: How attention is computed. "plain" forms all its logits at once; "blockwise"
            never does, nor do the kernels "splash" (TPU) and "cudnn" (GPU). "auto" takes the
            device's kernel if that agrees with the plain form on a small input, and logs which.
        lora: If set, projections get low-rank adapters.
        sliding_window: If set, how many tokens a decoder's token sees, itself included (Mistral).
        biases: Which projections have one: "qkv" in Qwen2, "all" in GPT-2. The head never does.
        qk_norm: Whether each head's query and key are normalized before RoPE (Qwen3).
        norm: RMSNorm, or LayerNorm with a bias (GPT-2).
        mlp: SwiGLU, or two layers around GELU's tanh approximation (GPT-2).
        learned_positions: If set, an embedding of this many positions replaces RoPE (GPT-2).
    """

    kind: Literal["decoder", "encoder"] = "decoder"
    vocab_size: PositiveInt | None = None
    width: PositiveInt = 128
    layers: PositiveInt = 4
    heads: PositiveInt = 4
    kv_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    hidden: PositiveInt = 384
    mla: MLAConfig | None = None
    moe: MoEConfig | None = None
    tie_embeddings: bool = False
    rope_theta: PositiveFloat = 10_000.0
    rope_scaling: RopeScaling | None = None
    norm_eps: PositiveFloat = 1e-5
    dtype: Literal["float32", "bfloat16"] = "float32"
    remat: bool | Literal["attention", "products"] = True
    attention: AttentionName = "auto"
    lora: LoRAConfig | None = None
    sliding_window: PositiveInt | None = None
    biases: Literal["none", "qkv", "all"] = "none"
    qk_norm: bool = False
    norm: Literal["rms", "layer"] = "rms"
    mlp: Literal["swiglu", "gelu"] = "swiglu"
    learned_positions: PositiveInt | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.dtype, str):  # Such as `jnp.bfloat16`.
            object.__setattr__(self, "dtype", np.dtype(self.dtype).name)
        check_fields(self)
        if self.mla:
            self._refuse("mla", "kv_heads", "head_dim", "biases", "qk_norm", "learned_positions")
        else:
            self._check_heads()
        if self.moe:
            self._refuse("moe", "mlp")
        if self.kind == "encoder":
            self._refuse("an encoder", "sliding_window")
        if self.learned_positions:
            self._refuse("learned_positions", "rope_theta", "rope_scaling")
        if self.lora and (unknown := set(self.lora.targets or ()) - set(self.projections)):
            raise ValueError(
                f"lora.targets names {min(unknown)!r}, but this model's projections are "
                f"{', '.join(self.projections)}"
            )

    def _refuse(self, case: str, *names: str) -> None:
        if given := [name for name in names if getattr(self, name) != getattr(ModelConfig, name)]:
            raise ValueError(
                f"these do not apply to {case}, so leave them unset: {', '.join(given)}"
            )

    def _check_heads(self) -> None:
        if self.heads % self.kv_groups:
            raise ValueError(f"kv_heads ({self.kv_heads}) must divide heads ({self.heads})")
        if self.head_dim is None and self.width % self.heads:
            raise ValueError(
                f"heads ({self.heads}) must divide width ({self.width}), unless head_dim is set"
            )
        if self.head_features % 2 and not self.learned_positions:
            raise ValueError(
                f"head_dim must be even, since RoPE rotates pairs, not {self.head_features}"
            )

    @property
    def kv_groups(self) -> int:
        """`kv_heads`, with its default filled in."""
        return self.kv_heads or self.heads

    @property
    def head_features(self) -> int:
        """`head_dim`, with its default filled in."""
        return self.head_dim or self.width // self.heads

    @property
    def projections(self) -> tuple[str, ...]:
        """The names of a block's dense layers, which are what LoRA can adapt."""
        attention = ("q_a", "q_b", "kv_a", "kv_b") if self.mla else ("qkv",)
        mlp = ("gate", "up", "down") if self.mlp == "swiglu" else ("up", "down")
        return (*attention, "out", *(() if self.moe else mlp))
