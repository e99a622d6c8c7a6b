"""Runs one part of a jaxpriv export, with JAX, NumPy and flatbuffers alone.

    python part.py INPUTS.npy OUTPUT [KEY]

The client turns inputs into templates (OUTPUT.npy), and the server templates into labels
(OUTPUT.json). part.json gives the shape of an input. From Python, call `load`.
"""

import functools
import hashlib
import hmac
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

KEY_BYTES = 32
_ROWS_PER_CALL = 256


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
        return hashlib.shake_256(digest).digest(3 * shape[0]) if shape else digest[:3]

    digits = np.frombuffer(b"".join(map(draw, inputs)), np.uint8).reshape(len(inputs), *shape, 3)
    return (digits @ 256.0 ** np.array([-1, -2, -3])).astype(np.float32)


def load(folder: str | Path = Path(__file__).parent, key: bytes = b"") -> Callable:
    """The part in a folder, as a function of an array with any number of rows.

    The client's returns templates, in the order of its inputs. The server's returns each target's
    labels. A certified or erasing client needs a ``key``: make it once with
    ``secrets.token_bytes(32)``, and keep it secret.
    """
    part = json.loads(Path(folder, "part.json").read_text("utf-8"))
    call = jax.jit(jax.export.deserialize(bytearray(Path(folder, "part.bin").read_bytes())).call)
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


def main(inputs: str, output: str, key: str | None = None) -> None:
    result = load(key=Path(key).read_bytes() if key else b"")(np.load(inputs))
    if isinstance(result, dict):
        Path(output).write_text(json.dumps(result), "utf-8")
    else:
        np.save(output, result)


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) in (3, 4) else sys.exit(__doc__)
