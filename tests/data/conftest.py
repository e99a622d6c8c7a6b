import io
import socket
import zipfile

import numpy as np
import pytest
from PIL import Image


@pytest.fixture(autouse=True)
def own_cache_and_no_network(tmp_path_factory, monkeypatch):
    def refuse(*args, **kwargs):
        pytest.fail("A test reached for the network.")

    monkeypatch.setenv("JAXPRIV_CACHE", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)


@pytest.fixture
def write(tmp_path):
    """Writes text or bytes to a path below the test's folder."""

    def write(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


@pytest.fixture
def picture():
    """An encoded image of smooth random colours or, given a grey level, of that alone."""

    def picture(seed=0, size=(12, 10), kind="PNG", grey=None, **options):
        coarse = np.random.default_rng(seed).integers(0, 256, (5, 5, 3), np.uint8)
        image = Image.fromarray(coarse if grey is None else np.full_like(coarse, grey))
        file = io.BytesIO()
        image.resize(size, Image.Resampling.BICUBIC).save(file, kind, **options)
        return file.getvalue()

    return picture


@pytest.fixture
def celeba(tmp_path, write, picture):
    """Twelve made-up pictures of six people, in the layout and format of the official download."""
    names = [f"{number:06}.jpg" for number in range(1, 13)]
    rows = "".join(f"{n} {(-1) ** i:2} {(-1) ** (i // 3):2}\r\n" for i, n in enumerate(names))
    write("celeba/list_attr_celeba.txt", f"12\r\nMale Young \r\n{rows}")
    people = [f"{name} {100 + i // 2}\r\n" for i, name in enumerate(names)]
    write("celeba/identity_CelebA.txt", "".join(reversed(people)))
    parts = [f"{name} {max(0, i // 2 - 3)}\r\n" for i, name in enumerate(names)]
    write("celeba/list_eval_partition.txt", "".join(parts))
    with zipfile.ZipFile(tmp_path / "celeba/img_align_celeba.zip", "w") as archive:
        for index, name in reversed(list(enumerate(names))):
            archive.writestr(f"img_align_celeba/{name}", picture(index, (178, 218), "JPEG"))
    return tmp_path / "celeba"
