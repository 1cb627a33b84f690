"""Importing optional dependencies when they are used."""

import importlib
from typing import Any


def require(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"This needs {module.partition('.')[0]}, from shbjax's {extra!r} extra. "
            f'In a clone of shbjax, run: pip install ".[{extra}]"'
        ) from error
