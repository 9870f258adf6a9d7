"""The parts of scripts/check-imports."""
