"""What is measured: the source, its sample and its conversions."""
