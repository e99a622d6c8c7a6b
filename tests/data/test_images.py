import joblib
import numpy as np
import pytest

from jaxpriv.data import _decoding as decoding
from jaxpriv.data._decoding import read_batches
from jaxpriv.data._images import list_files
from jaxpriv.data._pixels import Preparation
from jaxpriv.errors import JaxprivError


@pytest.mark.parametrize("processes", [False, True])
def test_batches_keep_names_and_pixels_together(write, picture, tmp_path, monkeypatch, processes):
    monkeypatch.setattr(decoding, "_BLOCK_BYTES", 5 * 12)  # Blocks of five, for batches of three.
    if processes:
        monkeypatch.setattr(joblib, "cpu_count", lambda: 2)
        monkeypatch.setattr(decoding, "_THREADS_UP_TO", 0)
        monkeypatch.setattr(decoding, "_PROCESSES_FROM", 0)
    for grey in range(12):
        write(f"{grey:02}.png", b"" if grey == 4 else picture(grey=grey))
    batches = list(read_batches(list_files(tmp_path), Preparation(2), 3, skip_bad=True))
    assert [len(names) for names, _ in batches] == [3, 3, 3, 2]
    greys = [grey for grey in range(12) if grey != 4]
    assert [int(name[:2]) for names, _ in batches for name in names] == greys
    assert np.concatenate([pixels[:, 0, 0, 0] for _, pixels in batches]).tolist() == greys
    with pytest.raises(JaxprivError, match=r"04\.png: the file is empty"):
        list(read_batches(list_files(tmp_path), Preparation(2), 3))


def test_files_and_folders_may_be_mixed(write, picture, tmp_path):
    write("more/a.png", picture(grey=2))
    listed = list_files([tmp_path / "more", write("a.png", picture(grey=1))])
    assert listed.names == [f"{tmp_path}/a.png", f"{tmp_path}/more/a.png"]
    ((_, pixels),) = read_batches(listed, Preparation(1), 8)
    assert pixels[:, 0, 0, 0].tolist() == [1, 2]


def test_linked_folders_are_followed_but_not_in_circles(write, picture, tmp_path):
    write("store/1.png", picture())
    (tmp_path / "photos").mkdir()
    (tmp_path / "photos/linked").symlink_to(tmp_path / "store")
    (tmp_path / "photos/again").symlink_to(tmp_path / "photos")
    assert list_files(tmp_path / "photos").names == ["linked/1.png"]


@pytest.mark.parametrize(
    ("place", "message"), [("absent", "is missing"), (".", "no images"), ("cut.zip", "damaged")]
)
def test_a_place_without_images_is_refused(write, tmp_path, place, message):
    write("cut.zip", b"PK\x03\x04")
    with pytest.raises(JaxprivError, match=message):
        list_files(tmp_path / place).without_other_files()
