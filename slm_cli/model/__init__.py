"""The one Transformer and its loss."""
