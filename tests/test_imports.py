"""What each entry point loads, in a process of its own."""

import subprocess
import sys

import pytest

import jaxpriv

READERS_AND_GAN = ["jaxpriv.data", "jaxpriv.audit.gan", "openpyxl"]


@pytest.mark.parametrize(
    ("statement", "unwanted"),
    [
        ("import jaxpriv; jaxpriv.JaxprivError", ["jax", "numpy", "pandas", "sklearn"]),
        ("import jaxpriv.cli", ["jax", "numpy", "pandas"]),
        ("from jaxpriv import encode, classify, export", ["sklearn", "scipy.stats"]),
        ("from jaxpriv import CertifiedTemplates; import jaxpriv.svm", READERS_AND_GAN),
        ("from jaxpriv.audit import audit", [*READERS_AND_GAN, "jaxpriv._distributed"]),
    ],
)
def test_an_entry_point_loads_only_what_it_needs(statement, unwanted):
    program = f"{statement}; import sys; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not set(unwanted) & set(loaded)


def test_the_losses_run_with_jax_alone():
    program = """
import importlib.metadata, sys
OF_JAX = {"jaxpriv", "jax", "jaxlib", "numpy", "scipy", "ml_dtypes", "opt_einsum"}
others = importlib.metadata.packages_distributions().keys() - OF_JAX - sys.modules.keys()
sys.modules.update(dict.fromkeys(others))
from jaxpriv import losses
print(losses.supcon([[1.0, 0], [0, 1], [1, 1]], [0, 0, 1]) > 0)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "True\n"


@pytest.mark.parametrize("name", jaxpriv.__all__)
def test_every_name_at_the_top_is_there(name):
    assert getattr(jaxpriv, name).__name__ == name
