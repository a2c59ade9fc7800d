"""Low-rank adapters on disk: a LoRA run's saves, PEFT's folders, and merging either into its base."""
