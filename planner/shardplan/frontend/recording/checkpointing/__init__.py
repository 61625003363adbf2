"""`torch.utils.checkpoint` inside a recorded forward pass."""
