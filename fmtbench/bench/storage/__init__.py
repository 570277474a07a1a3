"""The storages of a run: naming them, putting the data on them and probing them."""
