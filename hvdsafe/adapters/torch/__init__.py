"""PyTorch and torch.distributed."""
