"""The collectives on PyTorch's tensors, and their gradients."""
