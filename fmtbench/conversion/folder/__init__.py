"""The format `folder`: a source's own files under their own names, with smaller images.

Each file of the copy is a function of the source alone, so any worker can make any of them, and
`verify` can make them again.
"""
