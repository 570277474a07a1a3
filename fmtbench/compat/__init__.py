"""Stand-ins for torch's DataLoader and torchvision's ImageFolder, on fmtbench's own engine."""
