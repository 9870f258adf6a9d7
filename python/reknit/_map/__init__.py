"""The recipe for `job.map`, over rounds, state and data."""
