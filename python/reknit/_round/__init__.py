"""Membership, loops and their places, and a round from its beginning to its verdict.

This package knows nothing of state, data or gradients.
"""
