import json
import re
from html.parser import HTMLParser

import numpy as np
import pytest

from jaxpriv._report.page import draw_maps
from jaxpriv._report.wording import headline
from jaxpriv.audit import Audit, audit, write_report

NAME = '<script>alert("x")</script>{{ 7 * 7 }} & âge'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def result():
    rng = np.random.default_rng(0)
    images = rng.integers(256, size=(120, 8, 8), dtype=np.uint8)
    secret = np.where(images[:, 0, 0] > 127, NAME, "<b>")
    targets = {"<i>": np.repeat([NAME, "</svg>"], [117, 3])}
    return audit(images[:, 0], {NAME: secret}, targets, groups=np.arange(120) // 2, images=images)


def test_the_page_is_self_contained_and_names_stay_text(result, tmp_path):
    write_report(result, tmp_path, facts={NAME: NAME}, show_images=True)
    page = Page(tmp_path / "report.html")
    assert not {"script", "b", "i", "link", "a"} & {tag for tag, _ in page.tags}
    sources = [attributes["src"] for _, attributes in page.tags if "src" in attributes]
    assert len(sources) == 24
    assert all(source.startswith("data:image/png") for source in sources)
    assert f"These features give away {NAME}" in page.text
    assert "contains 8 of your original images" in page.text


def test_the_page_leaves_the_images_out_by_default_and_the_json_never_has_them(result, tmp_path):
    write_report(result, tmp_path)
    page = Page(tmp_path / "report.html")
    assert "img" not in {tag for tag, _ in page.tags}
    assert "contains none of your images" in page.text
    assert re.search(rf"SSIM\s*{result.reconstruction.ssim:.3f}", page.text)
    assert json.loads((tmp_path / "audit.json").read_text()) == result.to_dict() | {"run": {}}
    assert sorted(path.name for path in tmp_path.iterdir()) == ["audit.json", "report.html"]


@pytest.mark.parametrize(
    ("rows", "sentence"), [(200, "found no leak of the images."), (10, "not enough to tell")]
)
def test_images_alone_can_be_audited(tmp_path, rows, sentence):
    rng = np.random.default_rng(0)
    images = rng.integers(256, size=(rows, 8, 8), dtype=np.uint8)
    write_report(audit(rng.normal(size=rows), {}, images=images), tmp_path)
    assert sentence in Page(tmp_path / "report.html").text


def test_images_do_not_pass_on_an_interval_that_allows_a_large_gain():
    drawn = {"ssim_gain_interval": [0.0, 0.2]}
    figures = Audit().to_dict() | {"reconstruction": drawn}
    assert headline(figures)[0] == "too little data"


def test_the_headline_is_as_grave_as_the_worst_finding():
    found = {"verdict": "no leak found", "bound": None, "limit": None, "chance": 0.5}
    figures = Audit().to_dict() | {"private": {"Age": found}}
    assert headline(figures) == ("no leak found", "Newly trained attackers found no leak of Age.")
    assert headline(figures | {"passed": False}) == ("leak", "Not passed.")
    assert "nothing is known of Age" in headline(figures | {"in_step": False})[1]
    figures["private"]["Sex"] = found | {"verdict": "too little data"}
    assert headline(figures)[0] == "too little data"
    figures["reconstruction"] = {"ssim_gain_interval": [0.1, 0.2]}
    verdict, sentence = headline(figures)
    assert verdict == "leak"
    assert sentence.startswith("These features give away part of the images;")


@pytest.mark.parametrize("words", [1, 2, 12])
def test_the_map_keeps_a_code_word_together_and_in_the_frame(words):
    word = np.arange(60) % words
    (drawn,) = draw_maps(np.eye(words, dtype="f4")[word], {"word": word.astype(str)})
    places = np.array([dot[:2] for dot in drawn.dots])
    first = [dot[2] == drawn.legend[0].colour for dot in drawn.dots]
    assert places.min() > 0
    assert places.max() < 100
    assert 0 < places[first].std(axis=0).max() < 3


def test_every_word_of_a_small_code_has_its_own_place_on_the_map():
    words = np.array([[1, 0, -1], [1, 0, 1], [0, 1, -1], [0, 1, 1]])
    (drawn,) = draw_maps(words, {"word": np.array(list("abcd"))})
    assert len({(x, y) for x, y, _ in drawn.dots}) == 4
