"""Resize axes of an array with the values of `torch.nn.functional.interpolate`."""
