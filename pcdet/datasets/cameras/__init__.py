"""A frame's camera images on their way to a batch, and the points that are lifted from their 2D detections.

`loader` puts the parts together: it reads each image, lifts its `detections`, and fits it to the model's size.
"""
