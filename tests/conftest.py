"""Keeps every test on the CPU and off the network, with eight devices to split batches over."""

import os

os.environ.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1", HF_HUB_OFFLINE="1")

import jax

jax.config.update("jax_num_cpu_devices", 8)
