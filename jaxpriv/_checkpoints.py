"""Orbax checkpoints of pytrees of NumPy arrays."""

import contextlib
import glob
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np
import orbax.checkpoint as ocp

from jaxpriv._io import first_line, in_bucket, kind_of_fault


class Checkpoints:
    """The latest checkpoint in a folder. An older one goes only once its successor is whole.

    Every host holds the whole state, so each reads by itself and one writes by itself. A save thus
    waits for no other host, and is not lost with one.
    """

    def __init__(self, folder: Path, *, read_only: bool = False) -> None:
        host = jax.process_index()
        alone = ocp.options.MultiprocessingOptions(primary_host=host, active_processes={host})
        options = ocp.CheckpointManagerOptions(
            max_to_keep=1,
            create=False,
            cleanup_tmp_directories=not read_only,
            multiprocessing_options=alone,
        )
        self._folder = folder
        self._links: tempfile.TemporaryDirectory | None = None
        with self._naming_failure("opened"):
            if not read_only and not in_bucket(folder):
                folder.mkdir(parents=True, exist_ok=True)
            place = folder if in_bucket(folder) else folder.resolve()
            if glob.has_magic(str(place)) and not in_bucket(folder):
                # Orbax takes the path for a pattern, and so finds nothing under "study [v1]".
                self._links = tempfile.TemporaryDirectory()
                (link := Path(self._links.name, "checkpoints")).symlink_to(place)
                place = link
            self._manager = ocp.CheckpointManager(place, options=options)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with self._naming_failure("written"), self._links or contextlib.nullcontext():
            self._manager.close()

    def save(self, step: int, tree: Any) -> None:
        """Starts a save in the background. If that fails, the next save or the exit raises."""
        with self._naming_failure("written"):
            self._manager.save(step, args=ocp.args.StandardSave(tree), force=True)

    def restore(self, like: Any = None) -> Any:
        """The latest tree, or None. It has the structure of ``like``, or else nested dicts."""
        with self._naming_failure("read"):
            if (step := self._manager.latest_step()) is None:
                return None
        empty = jax.tree.map(lambda leaf: np.empty(leaf.shape, leaf.dtype), like)
        args = ocp.args.PyTreeRestore() if like is None else ocp.args.StandardRestore(empty)
        with self._naming_failure("read"):
            return self._manager.restore(step, args=args)

    @contextlib.contextmanager
    def _naming_failure(self, verb: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Orbax passes on a disk's faults as many kinds of error.
            raise kind_of_fault(self._folder, error, exists=verb != "read")(
                f"The checkpoint in {self._folder} cannot be {verb}: {first_line(error)}"
            ) from error
