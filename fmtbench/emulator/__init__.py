"""The emulated network disk and its profiles."""
