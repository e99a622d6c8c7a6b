"""Keeps every test on the CPU, off the network and out of the user's cache, with eight devices."""

import os

os.environ.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1", HF_HUB_OFFLINE="1")
# OpenMP's threads spin while they wait for a core that another worker has.
os.environ["OMP_NUM_THREADS"] = "1"

import jax
import pytest

jax.config.update("jax_num_cpu_devices", 8)


def pytest_configure(config):
    """Most of the tests' time is compilation, which pytest's cache folder keeps between runs."""
    if cache := getattr(config, "cache", None):
        jax.config.update("jax_compilation_cache_dir", str(cache.mkdir("compiled")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@pytest.fixture(autouse=True, scope="session")
def scratch_cache(tmp_path_factory):
    os.environ["JAXPRIV_CACHE"] = str(tmp_path_factory.mktemp("cache"))
