"""Disks and buckets behind one contract, `base.Store`, and control of the page cache."""
