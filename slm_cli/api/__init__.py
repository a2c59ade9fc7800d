"""The Python interface: `load` and the model that it returns, and `fit`, in `training.py`."""

from slm_cli.api.model import Model, load

__all__ = ["Model", "load"]
