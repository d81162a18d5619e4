"""A trained model's text, and its export."""

import os

from muon_optax._common.errors import blame
from muon_optax.data import load_tokenizer
from muon_optax.models import Transformer, export_llama, generate
from muon_optax.train.config.tables import Config
from muon_optax.train.storage.runs import load_model


def sample_text(
    model: Transformer,
    config: Config,
    prompt: str = "",
    *,
    tokens: int | None = None,
    temperature: float = 0.7,
    seed: int = 0,
) -> str:
    """`prompt` and the model's continuation of it. The prompt starts a document."""
    tokenizer = load_tokenizer(config.data.tokenizer)
    if tokens is None:
        tokens = 200 if config.data.tokenizer == "bytes" else 50
    given = [tokenizer.eos_id, *tokenizer.encode(prompt).tolist()]
    with blame("cannot sample"):
        added = generate(
            model,
            given,
            max_tokens=tokens,
            context=config.seq_len,
            temperature=temperature,
            seed=seed,
            eos_id=tokenizer.eos_id,
            vocab_size=tokenizer.vocab_size,
        )
    return tokenizer.decode(given + added)


def export_run(run: str | os.PathLike[str], folder: str | os.PathLike[str]) -> None:
    """Writes a run's newest model, and its tokenizer, as a Hugging Face Llama folder."""
    model, config = load_model(run)
    tokenizer = load_tokenizer(config.data.tokenizer)
    with blame(f"cannot export {run}"):
        export_llama(
            model,
            folder,
            max_position_embeddings=config.seq_len,
            bos_token_id=tokenizer.eos_id,
            eos_token_id=tokenizer.eos_id,
        )
    tokenizer.save(folder)
