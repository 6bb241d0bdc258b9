"""Libraries that the core install leaves out."""

import importlib
from typing import Any

from fedexec.language._errors import DataError


def imported(module: str, extra: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise DataError(f"{purpose} needs an extra.\nInstall it: pip install 'fedexec[{extra}]'") from error
