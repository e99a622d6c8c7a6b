import numpy as np
import pytest
from PIL import Image


@pytest.fixture(scope="session")
def home(tmp_path_factory):
    """111 images and their features, which neither two nor four devices share evenly."""
    home, rng = tmp_path_factory.mktemp("home"), np.random.default_rng(0)
    (home / "images").mkdir()
    lines, features = ["file,colour,coin,split"], []
    for i in range(111):
        pixels = rng.integers(100, size=(8, 8, 3), dtype=np.uint8)
        pixels[..., i % 2] += 150
        Image.fromarray(pixels).save(home / f"images/{i}.png")
        features.append(pixels.mean(axis=(0, 1)))
        split = "train" if i < 81 else "validation" if i < 101 else "test"
        # The last two of the ten test rows have the wrong label.
        lines.append(f"{i}.png,{(i + (i >= 109)) % 2},{i // 2 % 2},{split}")
    (home / "labels.csv").write_text("\n".join(lines))
    np.save(home / "features.npy", features)
    return home
