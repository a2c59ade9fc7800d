"""The one Transformer, its KV cache and its loss."""
