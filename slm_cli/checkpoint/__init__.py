"""Weights on disk: containers (how bytes are stored) and layouts (what tensors are called)."""
