"""Comparing results up to rounding."""

import pytest
import torch


def assert_close(got, expected, tolerance=2e-4):
    if isinstance(expected, torch.Tensor):
        torch.testing.assert_close(got, expected, rtol=tolerance, atol=tolerance)
    elif isinstance(expected, dict):
        assert got.keys() == expected.keys()
        for key in expected:
            assert_close(got[key], expected[key], tolerance)
    elif isinstance(expected, list | tuple):
        assert len(got) == len(expected), (got, expected)
        for one, other in zip(got, expected, strict=True):
            assert_close(one, other, tolerance)
    elif isinstance(expected, float) or hasattr(expected, "dtype"):
        assert got == pytest.approx(expected, rel=tolerance, abs=tolerance * 1e-2)
    else:
        assert got == expected
