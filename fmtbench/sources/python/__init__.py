"""Any map-style Python dataset as a source."""
