"""Your own model, loss and callback in the trainer, with its data, checkpoints and resume.

python train/own_model.py [--out runs/mixer] [--steps 200] [CONFIG.toml]
"""

import argparse

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from muon_optax.models import Encoded
from muon_optax.train import Loss, Progress, load_config, load_model, train


class Mixer(nnx.Module):
    """Predicts from the last four tokens. Its two methods make it a `LanguageModel`."""

    def __init__(self, vocab_size: int, rngs: nnx.Rngs) -> None:
        self.embed = nnx.Embed(vocab_size, 32, rngs=rngs)
        self.mix = nnx.Linear(4 * 32, 128, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        self.lm_head = nnx.Linear(128, vocab_size, use_bias=False, rngs=rngs)

    def encode(self, tokens: jax.Array, segment_ids: jax.Array, positions: jax.Array) -> Encoded:
        x = self.embed(tokens)
        # A row holds several documents, and `positions` starts at 0 in each.
        earlier = [jnp.roll(x, n, axis=1) * (positions >= n)[..., None] for n in range(4)]
        return Encoded(self.dropout(nnx.gelu(self.mix(jnp.concatenate(earlier, -1)))))

    def output_kernel(self) -> jax.Array:
        return self.lm_head.kernel[...]


def loss_with_accuracy(model: Mixer, batch: dict[str, jax.Array], key: jax.Array) -> Loss:
    """Optional: without it, a `LanguageModel` gets the built-in cross-entropy."""
    hidden = model.encode(batch["inputs"], batch["segment_ids"], batch["positions"]).hidden
    logits, targets, weights = hidden @ model.output_kernel(), batch["targets"], batch["weights"]
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, targets)
    right = ((logits.argmax(-1) == targets) * weights).sum()
    return Loss((losses * weights).sum(), weights.sum(), metrics={"accuracy": right})


def show_accuracy(progress: Progress) -> None:
    if progress.step % 20 == 0:
        print(f"step {progress.step}: accuracy {progress.metrics['accuracy']:.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("config", nargs="?")
    parser.add_argument("--out", default="runs/mixer")
    parser.add_argument("--steps", type=int, default=200)
    args = parser.parse_args()

    config = load_config(args.config, {"out": args.out, "steps": args.steps})
    train(config, model=Mixer, loss=loss_with_accuracy, callbacks=[show_accuracy])
    model, _ = load_model(args.out, model=Mixer)
    print(f"saved a {type(model).__name__} in {args.out}")
