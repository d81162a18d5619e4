"""Compiles the update with the real GPU compiler, without a GPU, and counts its cost beside Optax.

    pip install --no-deps jax-cuda13-pjrt jax-cuda13-plugin    # at the version of your JAX
    python -m benchmarks.gpu [WORD ...]

Words select cases by name. Autotuning needs a device, so it is off, and compile times leave it out.
"""

import sys

import jax
from jax.experimental import topologies

from benchmarks.compiled import HEADER, LLAMA_8B, alone, auto_mesh, report

# Compute capability, multiprocessors, shared memory of each in KiB, and memory's bytes a second.
CHIPS = {"H100": ((9, 0), 132, 228, 3350e9), "T4": ((7, 5), 40, 64, 320e9)}


def devices(chip: str, count: int) -> list[jax.Device]:
    (major, minor), cores, shared, bandwidth = CHIPS[chip]
    config = f"""
        platform_name: "CUDA"
        device_description_str: "{chip}"
        dnn_version_info {{ major: 9 minor: 12 }}
        gpu_device_info {{
            cuda_compute_capability {{ major: {major} minor: {minor} }}
            core_count: {cores} fpus_per_core: 128 clock_rate_ghz: 1.6
            threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 1024
            block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
            registers_per_core_limit: 65536 registers_per_block_limit: 65536
            shared_memory_per_core: {1024 * shared} shared_memory_per_block: 49152
            shared_memory_per_block_optin: {1024 * (shared - 1)}
            memory_bandwidth: {bandwidth:.0f} l2_cache_size: {2**22} device_memory_size: {2**37}
        }}"""
    return topologies.get_topology_desc(
        chip, "cuda", target_config=config, topology=f"1x1x{count}"
    ).devices


CASES = {
    "Llama-8B layer, one H100": (alone("Llama-8B layer"), "H100", {"fsdp": 1}),
    "Llama-8B, 8 H100s": (LLAMA_8B, "H100", {"fsdp": 8, "model": 1}),
    "GPT-2 layers, one T4": (alone("GPT-2 layers"), "T4", {"fsdp": 1}),
}


def main() -> None:
    jax.config.update("jax_platforms", "cpu")
    print(HEADER)
    for case, (leaves, chip, sizes) in CASES.items():
        if any(word in case for word in sys.argv[1:] or [""]):
            mesh = auto_mesh(devices(chip, sizes["fsdp"]), **sizes)
            report(case, leaves, mesh, flags={"xla_gpu_autotune_level": "0"})


if __name__ == "__main__":
    main()
