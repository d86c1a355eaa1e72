"""From scored boxes to detections: NMS, box fusion and test-time flips."""
