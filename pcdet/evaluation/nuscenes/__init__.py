"""The nuScenes detection benchmark: its metric, its scorer for a run, and its result file."""
