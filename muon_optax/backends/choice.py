"""Which backend a program gets: the one that the user named, or its platform's own."""

import dataclasses
import functools
from typing import Literal

from muon_optax.backends import cpu, gpu, tpu
from muon_optax.backends.backend import PLAIN, Backend

PlanName = Literal["auto", "cpu", "cpu_bfloat16", "tpu", "gpu", "plain"]
Symmetric = Literal["tiles", "kernel", "off"]

BACKENDS = {
    "cpu": cpu.CPU,
    "cpu_bfloat16": cpu.CPU_BFLOAT16,
    "tpu": tpu.TPU,
    "gpu": gpu.GPU,
    "plain": PLAIN,
}


def plan_name(plan: PlanName, platform: str) -> str:
    """What `plan` stands for on a platform, as `jax.Device.platform` names it."""
    if plan != "auto":
        return plan
    if platform == "cpu":
        return "cpu_bfloat16" if cpu.has_bfloat16() else "cpu"
    return "tpu" if platform == "tpu" else "gpu"


@functools.cache
def backend_for(plan: PlanName, symmetric: Symmetric, platform: str) -> Backend:
    """A plan as a platform can run it. A CPU emulates accelerators, kernels included."""
    backend = BACKENDS[plan_name(plan, platform)]
    emulated = platform == "cpu" and not backend.loops
    kernel = backend.kernel if symmetric == "kernel" and platform in ("cpu", "tpu") else None
    if kernel and emulated:
        kernel = functools.partial(kernel, interpret=True)  # type: ignore[call-arg]
    tile = None if symmetric == "off" else backend.tile
    return dataclasses.replace(backend, tile=tile, kernel=kernel, emulated=emulated)
