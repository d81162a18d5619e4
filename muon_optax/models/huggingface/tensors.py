"""Our weights to and from a family's tensors.

Ours are stacked over the layers, keep kernels as [in, out], and interleave Q, K and V by key head.
"""

from collections.abc import Callable

import numpy as np

from muon_optax.models.config import ModelConfig
from muon_optax.models.huggingface.family import Family

HEAD = "lm_head.weight"


def names_of(path: str, family: Family, config: ModelConfig) -> list[list[str]]:
    """For each layer of one of our weights, its tensor's name, or the three of Q, K and V."""
    module, _, leaf = path.rpartition("/")
    if module == "lm_head":
        return [[HEAD]]
    theirs = family.modules[module]
    parts = [theirs] if isinstance(theirs, str) else theirs
    layers = range(config.layers if _is_stacked(path) else 1)
    suffix = "bias" if leaf == "bias" else "weight"
    return [[f"{family.prefix}{part.format(i)}.{suffix}" for part in parts] for i in layers]


def from_tensors(
    path: str,
    shape: tuple[int, ...],
    read: Callable[[str], np.ndarray],
    family: Family,
    config: ModelConfig,
) -> np.ndarray:
    """Our float32 weight at `path`, which should have `shape`."""
    layers = []
    for names in names_of(path, family, config):
        parts = [_turned(path, read(name), family) for name in names]
        layers.append(parts[0] if len(parts) == 1 else np.concatenate(parts, axis=-1))
    value = np.stack(layers) if _is_stacked(path) else layers[0]
    if value.shape != shape:
        raise ValueError(f"{path} has shape {value.shape}, but the config says {shape}")
    if "/qkv/" in path:
        value = value.take(np.argsort(np.concatenate(_qkv_columns(config))), axis=-1)
    return value.astype(np.float32, copy=False)


def to_tensors(
    path: str, value: np.ndarray, family: Family, config: ModelConfig
) -> dict[str, np.ndarray]:
    """The tensors of our weight at `path`."""
    tensors = {}
    layers = value if _is_stacked(path) else value[None]
    for names, layer in zip(names_of(path, family, config), layers, strict=True):
        parts = [layer]
        if "/qkv/" in path:
            parts = [layer.take(columns, axis=-1) for columns in _qkv_columns(config)]
            parts = parts if len(names) > 1 else [np.concatenate(parts, axis=-1)]
        for name, part in zip(names, parts, strict=True):
            tensors[name] = np.ascontiguousarray(_turned(path, part, family))
    return tensors


def _is_stacked(path: str) -> bool:
    return path.startswith("blocks/")


def _turned(path: str, value: np.ndarray, family: Family) -> np.ndarray:
    """Transposes a kernel that they keep as [out, in], which the head always is."""
    outputs_first = family.outputs_first or not _is_stacked(path)
    return value.T if outputs_first and path.endswith("/kernel") else value


def _qkv_columns(config: ModelConfig) -> list[np.ndarray]:
    """Which outputs of our fused projection are Q, K and V."""
    features, groups = config.head_features, config.kv_groups
    columns = np.arange((config.heads + 2 * groups) * features).reshape(groups, -1, features)
    return [part.ravel() for part in np.split(columns, [-2, -1], axis=1)]
