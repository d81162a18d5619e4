"""The conventions of model families and of the libraries that they are written in.

Every family is tried on every tree, and speaks only of the leaves that it recognizes, so a model
may mix them. To add one, write a file with a `FAMILY`, and list it here.
"""

from muon_optax.layout.presets import (
    axlearn,
    big_vision,
    equinox,
    gemma,
    haiku,
    huggingface,
    keras,
    levanter,
    lora,
    maxtext,
    penzai,
)
from muon_optax.layout.presets.conventions import Conventions

# Where two speak of one leaf, the later wins: an adapter may sit in any model.
FAMILIES: dict[str, Conventions] = {
    "flax": Conventions(),  # The readers' own conventions are Flax's.
    "axlearn": axlearn.FAMILY,
    "big_vision": big_vision.FAMILY,
    "equinox": equinox.FAMILY,
    "gemma": gemma.FAMILY,
    "haiku": haiku.FAMILY,
    "huggingface": huggingface.FAMILY,
    "keras": keras.FAMILY,
    "levanter": levanter.FAMILY,
    "haliax": Conventions(order=levanter.FAMILY.order),
    "maxtext": maxtext.FAMILY,
    "penzai": penzai.FAMILY,
    "qwix": lora.FAMILY,
}
