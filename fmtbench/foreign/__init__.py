"""Datasets that other tools wrote: a module for each kind, and what they share."""
