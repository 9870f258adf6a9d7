"""What a worker needs in order to take the next step. This package knows nothing of loops or data."""
