"""Data that spells its own label, in random layouts: every label is right, or there is a cause."""

from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest

from jaxpriv.data.dataset import load_dataset
from jaxpriv.errors import JaxprivError
from jaxpriv.pipeline import load_features

ROWS = 24
WORDS = np.array(["ash", "elm", "oak"])


class Layout(NamedTuple):
    paths: list[str]  # Of the files, in the order of their true labels.
    truth: np.ndarray
    table: pd.DataFrame
    is_ambiguous: bool


def draw_layout(rng):
    numbers = rng.permutation(ROWS) + rng.choice([0, 1, 5000])
    stem = rng.choice(["{}", "{:06}", "IMG_{}", "é {}.v2"])
    suffix = rng.choice([".png", ".PNG", ".bmp"])
    folders = rng.choice([["", ""], ["in/", "in/"], ["x/", "y/deep/"]])[numbers % 2]
    stems = [stem.format(number) for number in numbers]
    paths = [f"{folder}{stem}{suffix}" for folder, stem in zip(folders, stems, strict=True)]
    spellings = [
        paths,
        [f"photos/{path}" for path in paths],
        [f"C:/data/photos/{path}".replace("/", "\\") for path in paths],
        [path.upper() for path in paths],
        [stem + suffix for stem in stems],
        [f"{stem}.jpeg" for stem in stems],
        stems,
        numbers if stem[0] == "{" else stems,
    ]
    names = spellings[rng.integers(len(spellings))]
    truth = rng.permutation(ROWS) % len(WORDS)
    title = rng.choice(["file", "Image Path", "image_id", "Bild", "name"])
    table = pd.DataFrame({title: names, "tree": WORDS[truth], "side": rng.permutation(ROWS) % 2})
    table = table.assign(age=rng.integers(15, 30, ROWS), weight=rng.random(ROWS))
    table = table.sample(frac=1, random_state=rng)
    running = rng.choice([None, "id", "Nr", ""])
    if running is not None:
        table[running] = np.arange(ROWS) + rng.integers(2)
    table = table[rng.permutation(table.columns)]
    # Bare numbers beside running numbers of the same range: either could be the names.
    are_bare = all(str(name).isdecimal() and str(name) == str(int(name)) for name in names)
    return Layout(paths, truth, table, bool(running) and are_bare and numbers.max() <= ROWS)


def save(frame, path, rng):
    path = path.with_suffix(rng.choice([".csv", ".csv", ".tsv", ".xlsx", ".parquet"]))
    if path.suffix == ".xlsx":
        frame.to_excel(path, index=False, startrow=rng.integers(3))
    elif path.suffix == ".parquet":
        frame.to_parquet(path, index=False)
    else:
        separator = "\t" if path.suffix == ".tsv" else rng.choice([",", ";"])
        text = rng.choice(["", "Spring\n\n"]) + frame.to_csv(index=False, sep=separator)
        path.write_text(
            text, rng.choice(["utf-8", "utf-8-sig"]), newline=rng.choice(["\n", "\r\n"])
        )
    return path


def check(layout, load):
    try:
        spelt, column = load()
    except JaxprivError as error:
        assert layout.is_ambiguous, error
        assert "disagree" in str(error)
    else:
        assert len(spelt) == ROWS
        np.testing.assert_array_equal(column.values(), WORDS[spelt])


@pytest.mark.parametrize("seed", range(100))
def test_images(tmp_path, write, picture, seed):
    layout = draw_layout(rng := np.random.default_rng(seed))
    for path, label in zip(layout.paths, layout.truth, strict=True):
        write(f"photos/{path}", picture(grey=label, size=(2, 2)))

    def load():
        labels = save(layout.table, tmp_path / "labels", rng)
        found = load_dataset(tmp_path / "photos", labels=labels, columns=["tree"], size=1)
        return found.images[:, 0, 0, 0], found.columns["tree"]

    check(layout, load)


@pytest.mark.parametrize("seed", range(100, 200))
def test_features(tmp_path, seed):
    layout = draw_layout(rng := np.random.default_rng(seed))
    title = rng.choice(["file", "sample_id", "source"])
    frame = pd.DataFrame({title: layout.paths, "f0": layout.truth + 0.5})
    if (running := rng.choice([None, "id", ""])) is not None:
        frame[running] = np.arange(ROWS) + rng.integers(2)
    frame = frame[rng.permutation(frame.columns)]

    def load():
        files = (
            save(frame, tmp_path / "features", rng),
            save(layout.table, tmp_path / "labels", rng),
        )
        found = load_features(*files, targets=["tree"], private=["side"])
        return found.inputs.squeeze(1).astype(int), found.targets["tree"]

    check(layout, load)
