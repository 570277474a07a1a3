"""Ranged reads of files, and control of the page cache."""
