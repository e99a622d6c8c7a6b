import jax
import pytest

from jaxpriv.losses._kernels import panels, xla


@pytest.fixture(scope="module")
def small_tiles():
    """Makes a few dozen rows span several tiles, the last one ragged."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(xla.TILE_ROWS, "cpu", 8)
        patch.setitem(panels.PANEL_ROWS, "cpu", 8)
        jax.clear_caches()
        yield
    jax.clear_caches()
