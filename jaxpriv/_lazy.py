"""Lets a package offer names without importing their modules, which take seconds."""

import importlib
from collections.abc import Callable, Mapping
from typing import Any


def on_use(package: str, homes: Mapping[str, str]) -> Callable[[str], Any]:
    """A package's ``__getattr__``. ``homes`` has the names in each relative module, with spaces."""

    def find(name: str) -> Any:
        for module, names in homes.items():
            if name in names.split():
                return getattr(importlib.import_module(module, package), name)
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return find
