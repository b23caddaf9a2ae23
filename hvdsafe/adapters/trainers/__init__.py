"""Libraries that run the training loop on top of PyTorch."""
