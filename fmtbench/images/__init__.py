"""Decoding, resizing and encoding: one set of rules for conversion and loading."""
