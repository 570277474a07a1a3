"""Files that describe the images of a folder: their boxes or their captions."""
