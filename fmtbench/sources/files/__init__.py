"""Reaching a source's files: folders, archives and text."""
