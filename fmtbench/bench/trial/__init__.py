"""One timed process, over any loader."""
