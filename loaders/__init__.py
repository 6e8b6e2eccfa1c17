"""Checkpoints, memory and tiers. Knows nothing of requests."""
