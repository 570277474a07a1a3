"""Plan trials, run them, and keep the results."""
