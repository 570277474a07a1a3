"""A decoder for ordinary JPEG files, which makes only the pixels of a box.

No library in a wheel can leave out what lies beside and above a crop. This one gives libjpeg's
pixels bit for bit, and declines every file that is unusual or damaged, for libjpeg to judge.
"""
