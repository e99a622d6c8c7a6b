"""Keeps every test on the CPU, off the network and out of the user's cache, with eight devices."""

import os

os.environ.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1", HF_HUB_OFFLINE="1")

import jax
import pytest

jax.config.update("jax_num_cpu_devices", 8)


@pytest.fixture(autouse=True, scope="session")
def scratch_cache(tmp_path_factory):
    os.environ["JAXPRIV_CACHE"] = str(tmp_path_factory.mktemp("cache"))
