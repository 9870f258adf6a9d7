"""The recipes for training: `job.rounds` over rounds, state and gradients, and `job.steps` over that and data."""
