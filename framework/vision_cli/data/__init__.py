"""From a plugin's samples to batches: list, hash, split, decode, cache and augment."""
