"""The examples in the docs and the docstrings run."""

import doctest
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

from jaxpriv.losses import contrastive, dependence, towers

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
RELEASED = ROOT / "tests/stored/format_1/examples.md"
# What each page's examples must leave behind. A page that gains an example needs a line here.
OUTCOMES = {
    "README.md": "templates.tolist() == [[1, 0], [0, 1]] and loss > 0 "
    "and result.private['secret'].verdict == 'leak'",
    "audit.md": "Path('audit/report.html').exists()",
    "certified.md": "(templates[:, :2].argmax(axis=1) == target).mean() > 0.98",
    "data.md": "test_images.shape[1:] == (8, 8, 1)",
    "erased.md": "templates.shape == (4000, 8) and eraser.audit_.passed",
    "examples.md": "len(templates) == 5",
    "losses.md": "0 < loss < 20 and abs(cached - direct).max() < 1e-5 < abs(direct).max()",
    "svm.md": "accuracy > 0.9 and 1 < budget.spent < 3",
    "training.md": "audit.target['odd'].accuracy > 0.9 and audit.passed "
    "and audit.private['five_or_more'].bound < 0.6 and not audit.code['bits']",
}


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [page for page in [*PAGES, RELEASED] if "```python" in page.read_text()],
    ids=lambda page: page.name,
)
def test_a_pages_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(jax, "local_devices", lambda: jax.devices()[:1])
    names = {"Path": Path}
    for example in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        exec(example, names)
    assert eval(OUTCOMES[page.name], names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_between_pages_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles]


@pytest.mark.parametrize("module", [contrastive, dependence, towers])
def test_docstring_examples(module):
    failed, attempted = doctest.testmod(module, extraglobs={"jnp": jnp})
    assert attempted and not failed
