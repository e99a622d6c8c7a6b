"""Runs one part of a jaxpriv export, with NumPy and either onnxruntime or JAX and flatbuffers.

    python part.py INPUTS OUTPUT [KEY]

The client turns inputs into templates (OUTPUT.npy), and the server templates into labels
(OUTPUT.json). INPUTS is a .npy file, whose rows have the shape in part.json. With Pillow, a client
of images also takes a photo or a folder of photos. A folder's templates come in a secret order,
which OUTPUT.rows.csv records: keep that to yourself. From Python, call `load`.
"""

import csv
import functools
import hashlib
import hmac
import io
import json
import random
import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

KEY_BYTES = 32
_ROWS_PER_CALL = 32


def keyed_draws(
    key: bytes, inputs: np.ndarray, *, pixels: bool = False, shape: tuple[int, ...] = ()
) -> np.ndarray:
    """Uniform numbers of this shape for each row, which only the row and the key decide."""
    if len(key) < KEY_BYTES:
        raise ValueError(f"The key must be at least {KEY_BYTES} random bytes; got {len(key)}.")

    def draw(row: np.ndarray) -> bytes:
        # One form for equal values: little-endian float64, and 0.0 for -0.0.
        plain = row if pixels else row.astype("<f8") + 0.0
        digest = hmac.digest(key, plain.tobytes(), "sha256")
        return hashlib.shake_256(digest).digest(3 * shape[0]) if shape > (1,) else digest[:3]

    digits = np.frombuffer(b"".join(map(draw, inputs)), np.uint8).reshape(len(inputs), *shape, 3)
    return (digits @ 256.0 ** np.array([-1, -2, -3])).astype(np.float32)


def _program(folder: Path) -> Callable:
    if not (folder / "part.onnx").exists():
        import jax

        return jax.jit(jax.export.deserialize(bytearray((folder / "part.bin").read_bytes())).call)
    import onnxruntime

    session = onnxruntime.InferenceSession(folder / "part.onnx", providers=["CPUExecutionProvider"])
    names = [each.name for each in session.get_inputs()]
    return lambda *inputs: session.run(None, dict(zip(names, inputs, strict=True)))[0]


def photo_reader(folder: str | Path = Path(__file__).parent) -> Callable[[Path], np.ndarray]:
    """A function from a photo's path to the very pixels that ``jaxpriv encode`` makes of it."""
    if not Path(folder, "photos.py").exists():
        raise ValueError("This part takes a .npy file, and no photos.")
    from PIL import Image

    size, _, channels = json.loads(Path(folder, "part.json").read_text("utf-8"))["input"]["shape"]
    photos = runpy.run_path(str(Path(folder, "photos.py")))
    formats = photos["formats"]()

    def read(path: Path) -> np.ndarray:
        try:
            content = Path(path).read_bytes()
            image = Image.open(io.BytesIO(content), formats=formats)
            return photos["prepare"](image, content, size, channels)
        except Exception as error:  # Pillow's decoders raise many kinds of error.
            raise ValueError(f"{path} cannot be read as a photo: {error}") from error

    return read


def load(folder: str | Path = Path(__file__).parent, key: bytes = b"") -> Callable:
    """The part in a folder, as a function of an array with any number of rows.

    The client's returns templates, in the order of its inputs. The server's returns each target's
    labels. A certified or erasing client needs a ``key``: make it once with
    ``secrets.token_bytes(32)``, and keep it secret.
    """
    part = json.loads(Path(folder, "part.json").read_text("utf-8"))
    call = _program(Path(folder))
    shape, dtype = tuple(part["input"]["shape"]), np.dtype(part["input"]["dtype"])
    # Taken off here, since float32 would lose a small spread around a large mean.
    centre = np.array(part["input"].get("centre", 0))
    draw_shape = (part["draws"],) if "draws" in part else ()
    draw = functools.partial(keyed_draws, key, pixels=dtype == np.uint8, shape=draw_shape)

    def run(inputs: Any) -> Any:
        inputs = np.asarray(inputs)
        if inputs.shape[1:] != shape or not len(inputs):
            raise ValueError(f"Expected one or more rows of shape {shape}; got {inputs.shape}.")
        if (dtype == np.uint8 and inputs.dtype != dtype) or not np.isfinite(inputs).all():
            raise ValueError(f"Expected finite values of type {dtype}; got {inputs.dtype}.")
        results = []
        for start in range(0, len(inputs), _ROWS_PER_CALL):
            rows = inputs[start : start + _ROWS_PER_CALL]
            draws = [draw(rows)] if part["needs_key"] else []
            results.append(call((rows - centre).astype(dtype), *draws))
        result = np.concatenate(results)
        if not np.isfinite(result).all():
            raise ValueError("A row is too far from the training rows.")
        if "targets" not in part:
            return result
        columns = zip(part["targets"], result.T, strict=True)
        return {name: [classes[code] for code in codes] for (name, classes), codes in columns}

    return run


def _of_folder(run: Callable, folder: Path, record: Path) -> np.ndarray:
    files = [path.relative_to(folder) for path in folder.rglob("*") if path.is_file()]
    files = [path for path in files if not any(part.startswith(".") for part in path.parts)]
    if record.exists() or not files:
        raise ValueError(f"{record} would be lost." if files else f"{folder} holds no photo.")
    random.SystemRandom().shuffle(files)
    read, parts = photo_reader(), range(0, len(files), _ROWS_PER_CALL)
    templates = [run([read(folder / f) for f in files[k : k + _ROWS_PER_CALL]]) for k in parts]
    with record.open("x", newline="", encoding="utf-8") as file:
        # With "./" in front, a spreadsheet runs no name.
        csv.writer(file).writerows([["file"], *([f"./{path.as_posix()}"] for path in files)])
    return np.concatenate(templates)


def main(inputs: str, output: str, key: str | None = None) -> None:
    run, source = load(key=Path(key).read_bytes() if key else b""), Path(inputs)
    if source.is_dir():
        result = _of_folder(run, source, Path(output.removesuffix(".npy") + ".rows.csv"))
    else:
        result = run(np.load(source) if source.suffix == ".npy" else [photo_reader()(source)])
    if isinstance(result, dict):
        Path(output).write_text(json.dumps(result), "utf-8")
    else:
        np.save(output, result)


if __name__ == "__main__":
    try:
        main(*sys.argv[1:]) if len(sys.argv) in (3, 4) else sys.exit(__doc__)
    except (OSError, ValueError) as error:
        sys.exit(f"Error: {error}")
