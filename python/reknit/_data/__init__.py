"""Data sources, their order, and their loading. This package knows nothing of rounds."""
