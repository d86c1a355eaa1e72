"""A frame's labels, and tables of them as text. The labelling tools' formats are in `datasets.label_formats`."""
