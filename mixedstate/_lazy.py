"""Packages that import their public names on first use."""

import ast
import importlib
import sys
from collections.abc import Callable
from pathlib import Path


def attach(package: str) -> tuple[Callable[[str], object], Callable[[], list[str]]]:
    """A package's `__getattr__` and `__dir__`, from the imports in its `if TYPE_CHECKING:` block."""
    module = sys.modules[package]
    tree = ast.parse(Path(str(module.__file__)).read_text(encoding="utf-8"))
    imports = (node for top in tree.body if isinstance(top, ast.If) for node in top.body)
    homes = {alias.name: str(n.module) for n in imports if isinstance(n, ast.ImportFrom) for alias in n.names}

    def get(name: str) -> object:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        if homes[name] == package:
            return importlib.import_module(f"{package}.{name}")
        value = getattr(importlib.import_module(homes[name]), name)
        setattr(module, name, value)
        return value

    return get, lambda: sorted(homes)
