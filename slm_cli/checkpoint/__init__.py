"""Models in files. A format is a container (how tensors are stored) plus a layout (what they are called)."""
