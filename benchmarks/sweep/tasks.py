"""The three models of the sweep, with their data."""

import dataclasses
from pathlib import Path

from muon_optax.data import FileFormat, Recipe, Source
from muon_optax.models import ModelConfig
from muon_optax.train import Config

_MODEL = ModelConfig(attention="plain")


def proxy() -> Config:
    """A tenth of the default's cost, for the search."""
    model = dataclasses.replace(_MODEL, width=64, layers=2, heads=2, hidden=192)
    return Config(seq_len=64, model=model)


def default() -> Config:
    """What `muon-optax train` trains: 0.9 M parameters on the bytes of Python's library."""
    return Config(model=_MODEL)


def large(corpus: Path | None, tokenizer: Path) -> Config:
    """4.5 M parameters on the `.rst.txt` files in a folder, with a BPE trained on a tenth."""
    if corpus is None:
        raise SystemExit("The large model needs --corpus: see docs/fewer-steps.md.")
    from tokenizers import ByteLevelBPETokenizer

    files = sorted(str(p) for p in corpus.rglob("*.rst.txt") if "translations" not in p.parts)
    bpe = ByteLevelBPETokenizer()
    bpe.train(files[::10], 2048, show_progress=False, special_tokens=["<|endoftext|>"])
    bpe.save(str(tokenizer))
    source = Source(tuple(files), format=FileFormat(kind="text", sample_by="document"))
    data = Recipe((source,), tokenizer=str(tokenizer), shuffle_window=2**20, holdout=0.05)
    return Config(batch_size=8, data=data, model=dataclasses.replace(_MODEL, width=256, hidden=768))
