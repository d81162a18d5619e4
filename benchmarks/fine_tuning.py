"""Muon beside AdamW at fine-tuning a pretrained model, in full and with LoRA.

    python -m benchmarks.fine_tuning [--model HUB_ID] [--steps N] [--rows N] [NAME[=RATE] ...]

The data is Python's standard library, and every run sees the same batches under the trainer's
default schedule. "Forgetting" is the rise of the loss on text that the untuned model wrote, which
estimates the KL divergence from it.
"""

import argparse
import dataclasses
import functools
import itertools
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import muon_optax as mx
from muon_optax.data import load_tokenizer, stdlib_recipe, token_batches
from muon_optax.models import LoRAConfig, Transformer, generate, load_pretrained
from muon_optax.train import Config
from muon_optax.train.loss import Batch, language_loss
from muon_optax.train.optimizer import make_schedule

_FULL, _LORA = (1e-4, 10**-3.5), (1e-3, 10**-2.5, 1e-2)
# Each one's peak rates, unless the command names one.
CONTENDERS = {"adamw": (5e-5, *_FULL), "muon": _FULL, "adamw-lora": _LORA, "muon-lora": _LORA}
TOKENS, HELD_OUT_ROWS, OWN_ROWS = 128, 16, 4


def mean_loss(model: Transformer, batch: Batch) -> jax.Array:
    loss = language_loss(model, batch)
    return loss.total / loss.targets


def own_text(model: Transformer, start: int) -> Batch:
    """A batch of the model's own samples."""
    draw = functools.partial(generate, model, [start], max_tokens=TOKENS, context=TOKENS)
    tokens = np.array([[start, *draw(seed=seed)] for seed in range(OWN_ROWS)], np.int32)
    ones = np.ones((OWN_ROWS, TOKENS), np.int32)
    places = {"segment_ids": ones, "positions": ones.cumsum(1) - 1, "weights": np.float32(ones)}
    return {"inputs": tokens[:, :-1], "targets": tokens[:, 1:], **places}


def tuner(base: Transformer, name: str, batches: list[Batch]) -> Callable[[float], Transformer]:
    """From a peak rate to the tuned model. The rate is traced, so the step compiles once."""
    lora = LoRAConfig() if name.endswith("lora") else None
    model = Transformer(dataclasses.replace(base.config, lora=lora, remat=False), rngs=nnx.Rngs(0))
    nnx.update(model, nnx.state(base))
    graphdef, first, frozen = nnx.split(model, nnx.LoRAParam if lora else nnx.Param, ...)
    layout = mx.layout_of(model) if name.startswith("muon") else mx.AUX
    shape = make_schedule(Config(steps=len(batches)), 1.0)

    def optimizer(rate: Any) -> optax.GradientTransformation:
        return mx.muon(lambda n: rate * shape(n), layout, weight_decay=0.1)

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(weights: Any, state: Any, frozen: Any, batch: Batch, rate: float) -> tuple[Any, Any]:
        grads = jax.grad(lambda w: mean_loss(nnx.merge(graphdef, w, frozen), batch))(weights)
        updates, state = optimizer(rate).update(grads, state, weights)
        return optax.apply_updates(weights, updates), state

    def tune(rate: float) -> Transformer:
        weights, state = jax.tree.map(jnp.copy, first), jax.jit(optimizer(rate).init)(first)
        for batch in batches:
            weights, state = jax.block_until_ready(step(weights, state, frozen, batch, rate))
        return nnx.merge(graphdef, weights, frozen)

    return tune


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("contenders", nargs="*", metavar="NAME[=RATE]", default=list(CONTENDERS))
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=24)
    parser.add_argument("--rows", type=int, default=2, help=f"of {TOKENS} tokens, in a batch")
    args = parser.parse_args()
    rates: dict[str, list[float]] = {}
    for name, _, rate in (contender.partition("=") for contender in args.contenders):
        rates.setdefault(name, []).extend([float(rate)] if rate else CONTENDERS.get(name, ()))
    if unknown := rates.keys() - CONTENDERS:
        parser.error(f"{min(unknown)} is none of {', '.join(CONTENDERS)}")

    base = load_pretrained(args.model)
    recipe = dataclasses.replace(stdlib_recipe(), tokenizer=args.model, shuffle_window=2**19)
    data = functools.partial(token_batches, recipe, seq_len=TOKENS, seed=0)
    batches = list(itertools.islice(data(batch_size=args.rows), args.steps))
    spread = next(iter(data(batch_size=32 * HELD_OUT_ROWS, evaluation=True)))
    held_out = {name: rows[::32] for name, rows in spread.items()}  # From several files.
    own = own_text(base, load_tokenizer(args.model).start_id)
    score = jax.jit(lambda model: jnp.stack([mean_loss(model, x) for x in (held_out, own)]))
    untuned, remembered = score(base)

    print("| Contender | Rate | Held-out loss | Forgetting | CPU seconds |\n|---|--:|--:|--:|--:|")
    print(f"| untuned | | {untuned:.3f} | | |", flush=True)
    for name in rates:
        tune = tuner(base, name, batches)
        for rate in rates[name]:
            began = time.process_time()
            loss, on_own = np.asarray(score(tune(rate)))
            spent = time.process_time() - began
            figures = f"{rate:.0e} | {loss:.3f} | {on_own - remembered:+.3f} | {spent:.0f}"
            print(f"| {name} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
