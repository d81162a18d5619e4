"""Settings for every test: eight simulated CPU devices, and seeded property tests."""

import os

# Nothing may look for credentials, a metadata server or Google's gRPC endpoint. Naming the platform
# keeps libtpu from it, and gcsfs reads its variable when it is imported.
os.environ.update(
    JAX_PLATFORMS="cpu",
    AWS_EC2_METADATA_DISABLED="true",
    DO_NOT_TRACK="1",
    GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false",
    NO_GCE_CHECK="true",
)

import hypothesis
import jax
import pytest

from tests.compiling import older_emitters

jax.config.update("jax_num_cpu_devices", 8)

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=25
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="module")
def quick_compiles():
    """Speeds up tests that compile many tiny programs, by not optimizing machine code.

    Tests of rounding, of the fast paths and against the reference data do without it.
    """
    before = jax.config.values["jax_disable_most_optimizations"]
    jax.config.update("jax_disable_most_optimizations", True)
    with older_emitters():
        yield
    jax.config.update("jax_disable_most_optimizations", before)


def pytest_make_parametrize_id(val):
    """Compressed bytes hold the time, and parallel workers must agree on every test's name."""
    return "bytes" if isinstance(val, bytes) else None
