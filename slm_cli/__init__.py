"""Train small language models and generate from them."""

__version__ = "0.1.0"
