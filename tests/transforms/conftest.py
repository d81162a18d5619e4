import jax
import pytest
from jax._src import compiler


@pytest.fixture(autouse=True)
def _strict_promotion():
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        yield


@pytest.fixture(scope="module")
def quick_compiles(quick_compiles):
    """Also keeps a program in one piece, where XLA would cut it up for many cores to compile."""
    options_of = compiler.get_compile_options

    def in_one_piece(*args, env_options_overrides=None, **more):
        overrides = {"xla_cpu_parallel_codegen_split_count": 1} | dict(env_options_overrides or {})
        return options_of(*args, env_options_overrides=overrides, **more)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compiler, "get_compile_options", in_one_piece)
        yield
