"""Quicker compiles, for tests whose tiny programs compile for longer than they run."""

import contextlib

import jax
import pytest
from jax._src import compiler


@contextlib.contextmanager
def older_emitters():
    """XLA's older code generator compiles three times as fast. Yields its flag, if XLA has it."""
    quick, options_of = {"xla_cpu_use_fusion_emitters": False}, compiler.get_compile_options
    try:
        jax.jit(lambda: 0, compiler_options=quick)()
    except jax.errors.JaxRuntimeError:
        quick = {}

    def quick_options(*args, env_options_overrides=None, **more):
        overrides = quick | dict(env_options_overrides or {})
        return options_of(*args, env_options_overrides=overrides, **more)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compiler, "get_compile_options", quick_options)
        yield " ".join(f"--{name}=false" for name in quick)
