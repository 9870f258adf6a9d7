"""Reducing a torch model's gradients and buffers in a round. This package knows nothing of data.

Importing any of its modules but `summary` imports torch.
"""
