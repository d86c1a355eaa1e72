"""Checks and times pcdet on a GPU, and writes one report. `make gpu-check` runs this."""
