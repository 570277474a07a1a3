"""Which samples an epoch takes, in which order, and how the ranks share them."""
