"""Train small language models and generate from them. `fit` trains one, and `load` opens one."""

from importlib import import_module
from typing import TYPE_CHECKING

from slm_cli.errors import SlmError

__version__ = "0.1.0"
__all__ = ["Completion", "Model", "Run", "SlmError", "fit", "load"]

if TYPE_CHECKING:
    from slm_cli.api.model import Model, load
    from slm_cli.api.training import Run, fit
    from slm_cli.decode.request import Completion
else:

    def __getattr__(name: str) -> object:
        """Import the API at first use, so that the command line does not pay for it."""
        if name in ("Run", "fit"):
            return getattr(import_module("slm_cli.api.training"), name)
        if name in __all__:
            return getattr(import_module("slm_cli.api.model"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        """For tab completion."""
        return sorted({*globals(), *__all__})
