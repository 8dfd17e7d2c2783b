"""Equinox modules, circuits and pair layers as `torch.nn.Module`s."""
