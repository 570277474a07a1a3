"""Samples that are kept in memory: the ring within an epoch, and caches across epochs."""
