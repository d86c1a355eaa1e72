"""Detects in the scans that it is sent, with whichever pcdet is on the path: `predictor.py CHECKPOINT`."""

import json
import sys

import numpy as np
import torch

from pcdet.inference import Predictor

if __name__ == "__main__":
    torch.set_num_threads(2)
    predictor = Predictor.from_checkpoint(sys.argv[1], "cpu")
    for line in sys.stdin:
        boxes, _, scores = predictor(np.load(line.strip()))
        print(json.dumps(np.column_stack([boxes, scores]).tolist()), flush=True)
