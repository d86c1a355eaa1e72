"""A simulated town, whose scans are close enough to real ones to train the starter model.

`vehicles`, `people` and `scenery` build things from `parts`. `streets` arranges them on a `plan`, `sensors` draws a
pattern of rays, `ray_casting` follows those, and `scan` puts a frame together. Lengths are in metres.
"""

from pcdet.datasets.town.source import TownSource as TownSource
