"""Folders of images, with their classes and masks."""
