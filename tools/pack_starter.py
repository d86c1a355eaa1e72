"""Make the checkpoint of a run of `cfgs/simulated/starter.yaml` the starter model. `make starter` calls this."""

import argparse
from pathlib import Path

from pcdet.models.starter import STARTER_FILE, pack_starter

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path, help="the run's best.pth")
    pack_starter(parser.parse_args().checkpoint)
    print(f"Wrote {STARTER_FILE}")
