"""What a config would take, found by compiling it."""

import contextlib
from typing import Any

import jax

import muon_optax as mx
from muon_optax.train.config.loading import with_vocabulary
from muon_optax.train.config.tables import Config
from muon_optax.train.mesh import describe_mesh, fewest_devices
from muon_optax.train.optimizer import make_layout
from muon_optax.train.program import Program


def report(config: Config) -> str:
    """Compiles the step, and reports parameters, routing and memory. No data is read."""
    program = Program(with_vocabulary(config), _devices(fewest_devices(config.mesh)))
    memory: Any = program.compile_step().memory_analysis()
    sizes = {
        "weights": _bytes_a_device(program.state.params),
        "optimizer state": _bytes_a_device(program.state.opt_state),
        "gradients, activations and other temporaries": memory.temp_size_in_bytes,
    }
    sizes["total"] = sum(sizes.values())
    layout = make_layout(config.optimizer, program.model)
    kind = program.mesh.devices.flat[0].device_kind
    return "\n".join(
        [
            mx.describe(program.state.params, layout, scale=config.optimizer.scale),
            "",
            f"parameters: {program.parameters:,}",
            f"tokens: {config.steps * config.batch_size * config.seq_len:,}",
            f"mesh: {describe_mesh(program.mesh.shape)}, {program.mesh.size} device(s)",
            f"memory a device, as compiled for {kind}:",
            *(f"  {size / 2**20:12,.1f} MiB  {name}" for name, size in sizes.items()),
        ]
    )


def _devices(needed: int) -> list[Any]:
    """The real devices if there are enough of them, or else the CPU's simulated ones."""
    if needed > max(jax.config.values["jax_num_cpu_devices"], 1):
        # Once JAX has started, the count is fixed, and `make_mesh` says that it is too low.
        with contextlib.suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", needed)
    return jax.devices() if jax.device_count() >= needed else jax.devices("cpu")


def _bytes_a_device(tree: Any) -> int:
    shards = (
        x.update(shape=x.sharding.shard_shape(x.shape), sharding=None)
        for x in jax.tree.leaves(tree)
    )
    return sum(x.size * x.dtype.itemsize for x in shards)
