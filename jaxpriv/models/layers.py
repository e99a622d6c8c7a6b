"""The convolution that every encoder uses, so that it can be tuned in one place."""

import flax.linen as nn
import jax
from jaxtyping import Array, Float


def convolve(
    x: Float[Array, "n h w c"], kernel: Float[Array, "k k c f"], stride: int
) -> Float[Array, "n y x f"]:
    """Cross-correlation with ``k // 2`` zeros on every side, as PyTorch's ResNets pad."""
    pad = kernel.shape[0] // 2
    return jax.lax.conv_general_dilated(
        x, kernel, (stride, stride), [(pad, pad)] * 2, dimension_numbers=("NHWC", "HWIO", "NHWC")
    )


class Conv(nn.Module):
    """A square convolution without bias. It keeps float32 weights and computes in x's dtype."""

    features: int
    size: int = 3
    stride: int = 1

    @nn.compact
    def __call__(self, x: Float[Array, "n h w c"]) -> Float[Array, "n y x f"]:
        shape = (self.size, self.size, x.shape[-1], self.features)
        he_normal = nn.initializers.variance_scaling(2.0, "fan_out", "normal")
        return convolve(x, self.param("kernel", he_normal, shape).astype(x.dtype), self.stride)
