"""The results file, and the statistics and advice that follow from it."""
