"""Data as people have it, before conversion."""
