"""The decoder and the encoder: one stack of blocks under two attention masks."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx, traverse_util

import muon_optax as mx
from muon_optax.models import sharding, vocabulary
from muon_optax.models.attention import forms
from muon_optax.models.attention.modules import Attend, Attention, LatentAttention
from muon_optax.models.attention.plain import SAVED, Mask
from muon_optax.models.config import ModelConfig
from muon_optax.models.experts import MixtureOfExperts, Routing
from muon_optax.models.layers import FeedForward, norm
from muon_optax.models.protocol import Encoded

_ATTENTION = "blocks/attention"

_policies = jax.checkpoint_policies
# What each value of `ModelConfig.remat` stores, beside each block's input.
_STORED = {
    True: None,
    "attention": _policies.save_only_these_names(SAVED),
    "products": _policies.save_from_both_policies(
        _policies.save_only_these_names(SAVED), _policies.dots_with_no_batch_dims_saveable
    ),
}


def _by_token(x: jax.Array) -> jax.Array:
    return sharding.constrain(x, sharding.BATCH_AXES, "context")


class Block(nnx.Module):
    """Attention and a feed-forward layer, each behind a norm and beside a residual."""

    def __init__(self, config: ModelConfig, *, rngs: nnx.Rngs) -> None:
        mla, moe = config.mla, config.moe
        self.attention_norm = norm(config.width, config, rngs)
        self.attention = (
            LatentAttention(config, mla, rngs=rngs) if mla else Attention(config, rngs=rngs)
        )
        self.mlp_norm = norm(config.width, config, rngs)
        self.mlp = (
            MixtureOfExperts(config, moe, rngs=rngs) if moe else FeedForward(config, rngs=rngs)
        )

    def __call__(
        self, x: jax.Array, positions: jax.Array, real: jax.Array, attend: Attend
    ) -> tuple[jax.Array, tuple[Any, Routing | None]]:
        out, by_product = self.attention(self.attention_norm(x), positions, attend)
        x = _by_token(x + out)
        if isinstance(self.mlp, MixtureOfExperts):
            out, routing = self.mlp(self.mlp_norm(x), real)
        else:
            out, routing = self.mlp(self.mlp_norm(x)), None
        return _by_token(x + out), (by_product, routing)


class Transformer(nnx.Module):
    """A decoder or a NeoBERT-style encoder, as `config.kind` says. It is a `LanguageModel`.

    The blocks are stacked on a leading axis and scanned, so depth adds no compilation time.

        model = Transformer(ModelConfig(vocab_size=256), rngs=nnx.Rngs(0))
        logits = model(jnp.zeros((2, 16), jnp.int32))  # [2, 16, 256]

    Args:
        config: What it is made of. `vocab_size` must be set.
        rngs: Draws the first weights, which are float32.
    """

    def __init__(self, config: ModelConfig, *, rngs: nnx.Rngs) -> None:
        if config.vocab_size is None:
            raise ValueError("a Transformer needs config.vocab_size")
        self.config = config
        self.embed = nnx.Embed(config.vocab_size, config.width, rngs=rngs)
        keys = jax.random.split(rngs.params(), config.layers)
        self.blocks = nnx.vmap(lambda key: Block(config, rngs=nnx.Rngs(key)))(keys)
        self.norm = norm(config.width, config, rngs)
        if not config.tie_embeddings:
            self.lm_head = nnx.Linear(
                config.width, config.vocab_size, use_bias=False, dtype=config.dtype, rngs=rngs
            )
        if config.learned_positions:
            self.position_embed = nnx.Embed(config.learned_positions, config.width, rngs=rngs)

    def __call__(
        self,
        tokens: jax.Array,
        segment_ids: jax.Array | None = None,
        positions: jax.Array | None = None,
    ) -> jax.Array:
        """The float32 logits [batch, time, vocab_size]; see `encode` for the arguments."""
        return self.logits(self.encode(tokens, segment_ids, positions).hidden)

    def encode(
        self,
        tokens: jax.Array,
        segment_ids: jax.Array | None = None,
        positions: jax.Array | None = None,
        *,
        max_logits: bool | jax.Array = False,
    ) -> Encoded:
        """Runs everything but the output head.

        Args:
            tokens: [batch, time] ids.
            segment_ids: Which document of its row each token is in, 0 being padding. Tokens
                attend only within their document. By default a row is one document.
            positions: Each token's place in its document; by default, in its row.
            max_logits: Whether to report each head's largest attention logit. It may be a traced
                flag, such as "this step clips": where that is false, the report may be zeros.

        Returns:
            The hidden states after the last norm, which mean nothing at padding.
        """
        c = self.config
        if segment_ids is None:
            segment_ids = jnp.ones_like(tokens)
        if positions is None:
            positions = jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape)
        attend = functools.partial(
            forms.attend,
            segment_ids=jnp.asarray(segment_ids, jnp.int32),
            mask=attention_mask(c),
            form=c.attention,
            report=max_logits,
        )
        hidden, largest, routing = run_blocks(
            self, tokens, positions, segment_ids != 0, lambda _: attend
        )
        return Encoded(hidden, None if largest is None else {_ATTENTION: largest}, routing)

    def output_kernel(self) -> jax.Array:
        """The output head's [width, vocab_size] matrix."""
        tied = self.config.tie_embeddings
        return self.embed.embedding[...].T if tied else self.lm_head.kernel[...]

    def logits(self, hidden: jax.Array) -> jax.Array:
        """The output head, from [batch, time, width] to float32 [batch, time, vocab_size]."""
        return vocabulary.all_logits(hidden, self.output_kernel())

    def qk_heads(self) -> dict[str, mx.Heads]:
        """The `heads` argument of `mx.qk_clip` for this model.

        Raises:
            ValueError: With `qk_norm` or `lora`, where the kernel's scale is not the logits'.
        """
        if self.config.qk_norm or self.config.lora:
            cause = "qk_norm undoes it" if self.config.qk_norm else "lora keeps the kernels frozen"
            raise ValueError(f"qk_clip cannot shrink this model's logits, as {cause}: leave it off")
        return {_ATTENTION: self.blocks.attention.qk_heads(_ATTENTION)}

    def partition_specs(self, params: Any) -> Any:
        """A PartitionSpec over the trainer's mesh axes for each of this model's `params`."""
        return sharding.partition_specs(params)

    def check_mesh(self, axis_sizes: Mapping[str, int]) -> None:
        """Raises ValueError unless a mesh with these axes can share out the heads and experts."""
        c = self.config
        tensor, context = axis_sizes.get("tensor", 1), axis_sizes.get("context", 1)
        if c.kv_groups % tensor:
            key = "kv_heads" if c.kv_heads else "heads"
            raise ValueError(f"tensor must divide model.{key} ({c.kv_groups})")
        if c.heads % (tensor * context):
            raise ValueError(f"context × tensor must divide model.heads ({c.heads})")
        if axis_sizes.get("expert", 1) > 1 and c.moe is None:
            raise ValueError("it has an expert axis, but model.moe is not set")

    def flops_per_token(self, seq_len: int) -> float:
        """The model FLOPs of training on one token, as PaLM counts them for MFU.

        That is 6 for each weight that multiplies the token, or 4 if LoRA freezes it, and
        attention's two products over the keys that a row of one document shows. Recomputation does
        not count.
        """
        c = self.config
        kernels = 4 if c.lora else 6
        flops = float(kernels * c.width * self.embed.num_embeddings)
        for name, weight in flat_weights(self.blocks).items():
            if weight.ndim > 2:  # A stack of matrices.
                share = c.moe.top_k / c.moe.experts if c.moe and "/experts/" in name else 1
                flops += (6 if "/lora_" in name else kernels) * share * math.prod(weight.shape)
        seen = min(c.sliding_window or seq_len, seq_len)
        keys = seen - seen * (seen - 1) / (2 * seq_len) if c.kind == "decoder" else seq_len
        features = c.mla.nope + c.mla.rope + c.mla.v if c.mla else 2 * c.head_features
        return flops + 6 * c.layers * c.heads * features * keys


def attention_mask(config: ModelConfig) -> Mask:
    """Which tokens of its document each of the model's tokens sees."""
    return Mask(config.kind == "decoder", config.sliding_window)


def run_blocks(
    model: Transformer,
    tokens: jax.Array,
    positions: jax.Array,
    real: jax.Array,
    attend_with: Callable[[Any], Attend],
    by_layer: Any = None,
) -> tuple[jax.Array, Any, Routing | None]:
    """From tokens to hidden states, leaving attention's dot product to the caller.

    Each layer attends by `attend_with(its slice of by_layer)`, which is how sampling brings in
    its cache. Returns the hidden states, attention's stacked by-products, and the routing.
    """
    c = model.config
    x = vocabulary.look_up(model.embed.embedding[...], tokens, c.dtype)
    if c.learned_positions:
        if tokens.shape[1] > c.learned_positions:
            raise ValueError(
                f"a row has {tokens.shape[1]} tokens, but the model has learned only "
                f"{c.learned_positions} positions: shorten seq_len"
            )
        x += vocabulary.look_up(model.position_embed.embedding[...], positions, c.dtype)
    graphdef, weights = nnx.split(model.blocks)

    def layer(x: jax.Array, slices: tuple[nnx.State, Any]) -> tuple[jax.Array, tuple]:
        return nnx.merge(graphdef, slices[0])(x, positions, real, attend_with(slices[1]))

    step = jax.checkpoint(layer, prevent_cse=False, policy=_STORED[c.remat]) if c.remat else layer
    x, (by_products, routing) = jax.lax.scan(step, _by_token(x), (weights, by_layer))
    return model.norm(x), by_products, routing


def abstract_model(config: ModelConfig) -> Transformer:
    """A model with shapes in place of its weights."""
    return nnx.eval_shape(lambda: Transformer(config, rngs=nnx.Rngs(0)))


def flat_weights(model: nnx.Module) -> dict[str, Any]:
    """A model's weights, by their paths."""
    return traverse_util.flatten_dict(nnx.to_pure_dict(nnx.state(model)), sep="/")


def merge_lora(model: Transformer) -> Transformer:
    """A model without adapters that computes the same: each kernel W becomes W + alpha / rank · AB.

    Args:
        model: It is left unchanged, and returned as it is if it has no adapters.
    """
    if (lora := model.config.lora) is None:
        return model
    weights = flat_weights(model)
    for layer in [name.removesuffix("/lora_a") for name in weights if name.endswith("/lora_a")]:
        a, b = (weights.pop(f"{layer}/lora_{side}").astype(jnp.float32) for side in "ab")
        change = lora.alpha / lora.rank * jnp.matmul(a, b, precision="highest")
        weights[f"{layer}/kernel"] = weights[f"{layer}/kernel"] + change
    merged = abstract_model(dataclasses.replace(model.config, lora=None))
    return nnx.merge(nnx.graphdef(merged), traverse_util.unflatten_dict(weights, sep="/"))
