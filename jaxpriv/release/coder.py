"""A fitted code in use, and as a file."""

import io
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxpriv.models.batching import in_batches, map_batches
from jaxpriv.release import code as codes
from jaxpriv.release.reader import Reader
from jaxpriv.stats.draws import draw_words

# 0.2.0 refuses a file with an array of this name. It would pass over any other, and leak.
_CONSTANT = "labelling_constant"


class Coder(NamedTuple):
    """Standardised features to templates."""

    reader: Reader
    code: codes.Code

    @jax.jit
    def chances(self, features: Float[Array, "n d"]) -> Float[Array, "n words"]:
        return codes.chances(self.code, features, self.reader.logits(features))

    @jax.jit
    def templates(self, features: Float[Array, "n d"], draws: Float[Array, " n"]) -> Array:
        """Rows of the codebook, or NaN where the features overflow."""
        chances = self.chances(features)
        rows = jnp.asarray(codes.codebook(self.code))[draw_words(chances, draws)]
        return jnp.where(jnp.isfinite(chances).all(axis=1, keepdims=True), rows, jnp.nan)

    def all_chances(self, features: np.ndarray) -> np.ndarray:
        return map_batches(self.chances, in_batches(features))

    def to_bytes(self) -> bytes:
        """An npz file of all but the reader's weights."""
        file, code = io.BytesIO(), self.code
        arrays: dict[str, Any] = {f"labelling_{i}": each for i, each in enumerate(code.labelling)}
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
        labelling = [arrays[f"labelling_{i}"] for i in range(targets)]
        return cls(
            Reader(reader_params, tuple(arrays["read_classes"].tolist())),
            codes.Code(labelling, arrays["projection"], arrays["offsets"], constant),
        )
