"""Logits to text: one sampler, one engine, and the back ends that compute logits."""
