"""Scans with their labels and detections, as pictures or in Rerun's viewer."""
