"""Tells the faults that will pass from those that will recur, among what libraries raise."""

import jax

from jaxpriv.errors import DeviceMemoryError, JaxprivError, TransientError
from jaxpriv.runs.places import first_line


def explain(error: BaseException) -> JaxprivError | None:
    """The error that a user should see, or None for a fault of jaxpriv's own."""
    if isinstance(error, JaxprivError):
        return error
    line = first_line(error)
    is_out_of_memory = "RESOURCE_EXHAUSTED" in line or "out of memory" in line.lower()
    is_one_cpu = is_out_of_memory and jax.process_count() == 1 and jax.default_backend() == "cpu"
    if isinstance(error, MemoryError) or is_one_cpu:
        return JaxprivError(f"Out of memory. Use fewer rows or columns. {line}")
    if is_out_of_memory:
        return DeviceMemoryError(
            f"A device is out of memory. Use a smaller --batch-size or --size. {line}"
        )
    if isinstance(error, OSError):
        return JaxprivError(str(error))
    # A broken collective comes as either kind.
    is_from_xla = isinstance(error, jax.errors.JaxRuntimeError) or "Gloo" in str(error)
    will_recur = line.startswith(("INVALID_ARGUMENT", "UNIMPLEMENTED")) or "Mosaic" in line
    if is_from_xla and not will_recur and jax.distributed.is_initialized():
        return TransientError(
            f"The devices' shared work failed, as it does when another host dies: {line}\n"
            "Run the same command on every host to go on."
        )
    return None
