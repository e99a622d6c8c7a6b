import os

import pytest

from jaxpriv.data import _decoding as decoding
from jaxpriv.data._decoding import cache_folder, decode_cached
from jaxpriv.data._images import list_files
from jaxpriv.data._pixels import Preparation
from jaxpriv.errors import JaxprivError


@pytest.fixture
def folder(write, picture, tmp_path):
    for grey in range(6):
        write(f"photos/{grey}.bmp", picture(grey=grey, kind="BMP"))
    return tmp_path / "photos"


@pytest.fixture
def decodes(monkeypatch):
    """Everything that gets decoded, in blocks of two."""
    seen, prepare = [], decoding.prepare_images
    monkeypatch.setattr(decoding, "_BLOCK_BYTES", 2 * 12)
    monkeypatch.setattr(
        decoding, "prepare_images", lambda x, how: seen.extend(x) or prepare(x, how)
    )
    return seen


def greys(folder, **options):
    return decode_cached(list_files(folder), Preparation(2), **options).pixels[:, 0, 0, 0]


def test_a_second_pass_decodes_nothing(folder, decodes):
    assert greys(folder).tolist() == greys(folder).tolist() == [0, 1, 2, 3, 4, 5]
    assert len(decodes) == 6


def test_a_change_that_keeps_size_and_date_is_noticed_and_spares_a_running_reader(folder, picture):
    earlier, status = greys(folder), (folder / "3.bmp").stat()
    while (folder / "3.bmp").stat().st_ctime_ns == status.st_ctime_ns:  # The clock is coarse.
        (folder / "3.bmp").write_bytes(picture(grey=99, kind="BMP"))
    os.utime(folder / "3.bmp", ns=(status.st_atime_ns, status.st_mtime_ns))
    assert greys(folder).tolist() == [0, 1, 2, 99, 4, 5]
    assert earlier.tolist() == [0, 1, 2, 3, 4, 5]


def test_an_interrupted_pass_goes_on_where_it_stopped(folder, decodes):
    def interrupt(task, done, total):
        if done == 4:
            raise KeyboardInterrupt

    (folder / "1.bmp").write_bytes(b"")
    with pytest.raises(KeyboardInterrupt):
        greys(folder, progress=interrupt)
    with next(cache_folder().rglob("*.pixels")).open("ab") as file:
        file.write(b"half a block")
    decodes.clear()
    assert greys(folder, skip_bad=True).tolist() == [0, 2, 3, 4, 5]
    assert sorted(path.name for path in decodes) == ["4.bmp", "5.bmp"]
    with pytest.raises(JaxprivError, match=r"1\.bmp"):
        greys(folder)


@pytest.mark.parametrize("pattern", ["*.pixels", "*.json"])
def test_a_cut_entry_is_made_again(folder, pattern):
    greys(folder)
    os.truncate(next(cache_folder().rglob(pattern)), 5)
    assert greys(folder).tolist() == [0, 1, 2, 3, 4, 5]


def test_old_entries_are_dropped(folder):
    for grey in range(5):
        (folder / f"{grey}.bmp").unlink()
        assert greys(folder).tolist() == list(range(grey + 1, 6))
    assert len(list(cache_folder().rglob("*.pixels"))) == 3


def test_a_cache_that_cannot_be_written_names_the_variable(folder, write, monkeypatch):
    monkeypatch.setenv("JAXPRIV_CACHE", str(write("a file", "")))
    with pytest.raises(JaxprivError, match="Set JAXPRIV_CACHE"):
        greys(folder)
