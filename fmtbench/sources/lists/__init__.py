"""List files: a line for each sample, with its paths and its numbers."""
