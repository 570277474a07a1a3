"""Running torchvision's and timm's transforms as programs. Neither library is ever imported."""
