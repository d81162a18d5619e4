"""cuDNN's fused attention for NVIDIA GPUs, through JAX's public interface.

That interface knows documents only as a [time, time] mask for each row, which the heads share. The
mask grows with the square of the length, so long rows are left to the blockwise form.
"""

import functools

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from muon_optax.models.attention.plain import SAVED, Mask, pad_time, with_equal_features
from muon_optax.models.sharding import platform

# Here a row's mask is 128 MiB, less than one feed-forward activation of a 7B model.
_LONGEST = 8192


def obstacle(time: int, dtype: jnp.dtype) -> str | None:
    """Why cuDNN cannot take this case, as far as is known without calling it."""
    if platform() != "gpu":
        return f"it needs a GPU, and this is a {platform().upper()}"
    if dtype != jnp.bfloat16:
        return f"it needs dtype bfloat16, not {dtype}"
    if time > _LONGEST:
        return f"its mask would be too large beyond {_LONGEST} tokens a row"
    return None


def attend(
    q: jax.Array, k: jax.Array, v: jax.Array, segment_ids: jax.Array, mask: Mask, report: bool
) -> tuple[jax.Array, None]:
    """The cuDNN form. `is_causal` repeats what the mask says, but lets the kernel skip blocks."""
    time = q.shape[1]
    q, k, v, ids = pad_time(time + time % 2, q, k, v, segment_ids)  # With a mask, it must be even.
    fused = functools.partial(
        jax.nn.dot_product_attention, is_causal=mask.causal, implementation="cudnn"
    )
    out = with_equal_features(fused, q, k, v, mask.visible(ids, ids))
    return checkpoint_name(out[:, :time], SAVED), None
