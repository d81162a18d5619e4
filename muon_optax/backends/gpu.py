"""GPUs, from the T4 on. The costs follow from an H100's published rates, and have not been timed.

Products are float16. It is as quick as bfloat16, a T4 has nothing else, and its three extra bits
let five steps run on the Gram matrix with one restart (Dao et al., Gram Newton-Schulz). Blocks are
normalized before they are rounded to it, so its narrow range does no harm.
"""

import jax.numpy as jnp

from muon_optax.backends.backend import Backend

GPU = Backend(
    jnp.dtype(jnp.float16),
    half_rows=16,
    half_gain=45,
    half_margin=1.02,
    half_results=True,  # XLA adds to a product in a second kernel, which would read float32.
    float32_cost=15,  # 990 TFLOP/s over 67.
    memory_cost=300,  # Over 3.35 TB/s.
    link_cost=2000,  # Over NVLink's 450 GB/s each way.
    tile=768,  # A smaller tile leaves most of the multiprocessors idle.
    most_tiles=5,
)
