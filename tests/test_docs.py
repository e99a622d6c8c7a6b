"""The examples in the docs and the docstrings run."""

import doctest
import re
from pathlib import Path

import jax.numpy as jnp
import pytest

from jaxpriv.losses import contrastive, dependence


def test_the_train_step_in_the_losses_page():
    page = (Path(__file__).parents[1] / "docs" / "losses.md").read_text()
    names = {}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names)
    assert 0 < names["loss"] < 20


@pytest.mark.parametrize("module", [contrastive, dependence])
def test_docstring_examples(module):
    failed, attempted = doctest.testmod(module, extraglobs={"jnp": jnp})
    assert attempted and not failed
