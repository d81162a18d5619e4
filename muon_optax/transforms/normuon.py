"""NorMuon (Li et al.): a second moment for each output neuron."""

import jax
import jax.numpy as jnp

from muon_optax.distributed.shards import ShardedBlocks
from muon_optax.transforms.rounding import rounded


def normalize_neurons(
    step: jax.Array, moment: jax.Array, blocks: ShardedBlocks, decay: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Divides each neuron by its running RMS, then restores each block's Frobenius norm.

    Returns:
        The new step and the new moment.
    """
    squares = blocks.output_sums(step * step)
    moment = rounded(decay * moment) + rounded((1 - decay) * squares / blocks.fan_in)
    weight = 1 / (jnp.sqrt(moment) + 1e-8)
    before, after = blocks.block_sums(squares), blocks.block_sums(squares * weight**2)
    return step * (weight * jnp.sqrt(before / jnp.where(after == 0, 1, after))), moment
