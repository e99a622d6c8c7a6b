"""What is released, certified or audited is computed in float32 on every platform."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax

Function = TypeVar("Function", bound=Callable)


def in_float32(function: Function) -> Function:
    """Without this, an accelerator rounds the factors of its products to TF32 or bfloat16."""

    @functools.wraps(function)
    def exact(*arguments: Any, **options: Any) -> Any:
        with jax.default_matmul_precision("highest"):
            return function(*arguments, **options)

    return cast(Function, exact)
