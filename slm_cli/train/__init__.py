"""The training loop and what it needs: plan, optimizers, devices, run folder."""
