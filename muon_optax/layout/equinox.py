"""Reads Equinox's stock layers by type. They are pytree nodes, so the parameters carry them."""

from muon_optax._common.paths import Leaves, last, parent
from muon_optax.layout.axes import trailing
from muon_optax.layout.policy import Kind, Reading
from muon_optax.layout.rules import Matrix


def known_leaves(leaves: Leaves) -> dict[str, Reading]:
    """The leaves whose modules settle what they are, under any number of stack axes."""
    known = {}
    for path in leaves.values:
        module = leaves.nodes.get(parent(path))
        # By name, so that Equinox need not be installed.
        types = {t.__name__ for t in type(module).__mro__ if t.__module__.startswith("equinox.nn")}
        if last(path) != "weight":
            continue
        if "Linear" in types:
            known[path] = Reading(Kind.HIDDEN, trailing(1, 1, outputs_first=True))
        elif types & {"Conv", "ConvTranspose"}:
            inputs = 1 + getattr(module, "num_spatial_dims")  # noqa: B009
            known[path] = Reading(Kind.HIDDEN, trailing(inputs, 1, outputs_first=True))
        elif "Embedding" in types:
            known[path] = Reading(Kind.EMBEDDING, Matrix())
        elif any(name.endswith("Norm") for name in types):
            known[path] = Reading(Kind.VECTOR)
    return known
