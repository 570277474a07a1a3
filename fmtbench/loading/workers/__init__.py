"""The threads and processes that do the work on samples."""
