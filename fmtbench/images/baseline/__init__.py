"""A decoder for ordinary JPEG files, which makes only the pixels of a box.

Pillow and simplejpeg cannot leave out what lies beside and above a crop. This one gives libjpeg's
pixels bit for bit, and declines a file that is unusual or looks damaged, for libjpeg to judge.
"""
