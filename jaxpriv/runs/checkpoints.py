"""Orbax checkpoints of pytrees of NumPy arrays."""

from pathlib import Path
from typing import Any, Self

import jax
import numpy as np
import orbax.checkpoint as ocp

from jaxpriv.errors import JaxprivError


class Checkpoints:
    """The latest checkpoint in a folder. An older one goes only once its successor is whole."""

    def __init__(self, folder: Path, *, read_only: bool = False) -> None:
        options = ocp.CheckpointManagerOptions(
            max_to_keep=1, create=not read_only, cleanup_tmp_directories=not read_only
        )
        self._folder = folder
        self._manager = ocp.CheckpointManager(folder.resolve(), options=options)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._manager.close()

    def save(self, step: int, tree: Any) -> None:
        """Starts a save in the background."""
        self._manager.save(step, args=ocp.args.StandardSave(tree), force=True)

    def wait(self) -> None:
        self._manager.wait_until_finished()

    def restore(self, like: Any = None) -> Any:
        """The latest tree, or None. It has the structure of ``like``, or else nested dicts."""
        if (step := self._manager.latest_step()) is None:
            return None
        empty = jax.tree.map(lambda leaf: np.empty(leaf.shape, leaf.dtype), like)
        try:
            args = ocp.args.PyTreeRestore() if like is None else ocp.args.StandardRestore(empty)
            return self._manager.restore(step, args=args)
        except Exception as error:  # Orbax passes on damaged files as many kinds of error.
            reason = str(error).partition("\n")[0][:200]
            raise JaxprivError(
                f"The checkpoint in {self._folder} cannot be read: {reason}"
            ) from error
