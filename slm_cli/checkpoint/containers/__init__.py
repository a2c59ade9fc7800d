"""How tensors are stored, whatever they mean. Reading maps the file and needs no torch."""
