"""The errors that users are meant to read."""

import importlib
from types import ModuleType


class LensxError(Exception):
    """A problem that the user can fix. Its message is one line: the cause, then the fix."""


class DamagedStore(LensxError):
    """A file of a store is missing or is not what was written."""


def first_line(error: BaseException) -> str:
    """Another library's error, short enough to quote in ours."""
    return (str(error).strip() or type(error).__name__).splitlines()[0]


def require(module: str, extra: str) -> ModuleType:
    """Imports an optional dependency, or says how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise LensxError(f"This needs {module}. In the lensx checkout, run: pip install '.[{extra}]'") from error
