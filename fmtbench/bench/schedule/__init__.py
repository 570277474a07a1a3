"""Which trials run and in what order: cases, budget, search and clients."""
