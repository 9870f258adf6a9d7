"""Passes that all members make together: their collectives, the gradients of those, and SyncBatchNorm."""
