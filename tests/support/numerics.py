"""Comparing a result with its float64 reference."""

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TOLERANCE = {torch.float32: 1e-5, torch.bfloat16: 1e-2, torch.float16: 2e-3}
# Triton's interpreter has no bfloat16 arithmetic.
DTYPES = list(TOLERANCE) if DEVICE == "cuda" else [torch.float32, torch.float16]


def assert_close(name, actual, expected, tolerance):
    """The relative RMS error is within `tolerance`. NaN never passes."""
    assert actual.shape == expected.shape, f"{name}: shape {tuple(actual.shape)}, expected {tuple(expected.shape)}"
    error = actual.detach().double().cpu() - expected.detach().double().cpu()
    if error.numel():
        rms = error.norm() / expected.detach().double().cpu().norm().clamp_min(1e-12)
        assert rms <= tolerance, f"{name}: relative RMS error {rms:.2e}, largest error {error.abs().max():.2e}"
