"""A results file to terminal, Markdown, CSV and HTML."""
