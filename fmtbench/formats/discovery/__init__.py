"""Finds what a path holds, and gives another tool's dataset a manifest and an index."""
