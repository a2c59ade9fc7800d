"""What a model is: its config, its table of tensors, and the presets. No torch."""
