"""Detects in the scans that it is sent, with whichever pcdet is on the path: `predictor.py CHECKPOINT`.

Each line of standard input names a `.npy` file. The answer is a line of JSON, with a box and its score in each row.
`--baseline` runs this file on an older checkout, so it may use only pcdet's public names, and nothing of `benchmarks`.
"""

import json
import sys

import numpy as np
import torch

from pcdet.inference import Predictor


def main() -> None:
    """Answers until standard input is closed."""
    torch.set_num_threads(2)
    predictor = Predictor.from_checkpoint(sys.argv[1], "cpu")
    for line in sys.stdin:
        points = np.load(line.strip())
        boxes, _, scores = predictor(points)
        rows = np.column_stack([boxes, scores]).tolist()
        print(json.dumps(rows), flush=True)


if __name__ == "__main__":
    main()
