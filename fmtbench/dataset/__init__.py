"""Fields and samples over any format or source."""
