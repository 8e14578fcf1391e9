"""Speeding up a model that was written in `torch.nn`: convert, revert and explain."""
