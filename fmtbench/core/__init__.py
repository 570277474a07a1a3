"""Schema, manifest, index and errors."""
