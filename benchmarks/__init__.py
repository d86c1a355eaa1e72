"""Measurements. `docs/performance.md` and `docs/gpu.md` say how to run each."""
