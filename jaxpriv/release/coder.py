"""A fitted code in use, and as a file."""

import io
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxpriv._models.apply import map_rows
from jaxpriv._stats.certificate import draw_codewords
from jaxpriv.release import code as codes
from jaxpriv.release.reader import Reader

# 0.2.0 refuses a file with an array of this name. It would pass over any other, and leak.
_CONSTANT = "labelling_constant"


class Coder(NamedTuple):
    """The certified `Mechanism`."""

    reader: Reader
    code: codes.Code

    @property
    def template_size(self) -> int:
        return sum(self.code.classes) + self.code.bits

    @property
    def draw_shape(self) -> tuple[int, ...]:
        return ()

    @jax.jit
    def probabilities(self, features: Float[Array, "n d"]) -> Float[Array, "n words"]:
        return codes.probabilities(self.code, features, self.reader.logits(features))

    @jax.jit
    def templates(self, features: Float[Array, "n d"], draws: Float[Array, " n"]) -> Array:
        """Rows of the codebook, or NaN where the features overflow."""
        probabilities = self.probabilities(features)
        rows = jnp.asarray(codes.codebook(self.code))[draw_codewords(probabilities, draws)]
        return jnp.where(jnp.isfinite(probabilities).all(axis=1, keepdims=True), rows, jnp.nan)

    def predict(self, templates: Float[Array, "n size"]) -> Array:
        return codes.read_labels(self.code.classes, templates)

    def could_make(self, templates: np.ndarray) -> np.ndarray:
        codewords = set(map(bytes, codes.codebook(self.code)))
        return np.array([bytes(row + 0) in codewords for row in templates])

    def all_probabilities(self, features: np.ndarray) -> np.ndarray:
        return map_rows(self.probabilities, features)

    def to_bytes(self) -> bytes:
        """An npz file of all but the reader's weights."""
        file, code = io.BytesIO(), self.code
        arrays: dict[str, Any] = {
            f"labelling_{i}": each for i, each in enumerate(code.equalized_odds)
        }
        arrays |= {"projection": code.projection, "offsets": code.offsets}
        if code.constant is not None:
            arrays[_CONSTANT] = code.constant
        np.savez(file, read_classes=self.reader.classes, **arrays)
        return file.getvalue()

    @classmethod
    def from_bytes(cls, content: bytes, reader_params: Any) -> Self:
        arrays = dict(np.load(io.BytesIO(content)))
        constant = arrays.pop(_CONSTANT, None)
        targets = sum(name.startswith("labelling_") for name in arrays)
        equalized_odds = [arrays[f"labelling_{i}"] for i in range(targets)]
        return cls(
            Reader(reader_params, tuple(arrays["read_classes"].tolist())),
            codes.Code(equalized_odds, arrays["projection"], arrays["offsets"], constant),
        )
