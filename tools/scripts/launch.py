"""torchrun, with restarts on, and with a rank's own error as the last thing printed. It takes the same arguments."""

import logging
import os
import sys
import tempfile
from pathlib import Path

from torch.distributed import run
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError


def main() -> int:
    """Return the exit status. A rank that ends in good order leaves its own in a file, and that is then ours."""
    with tempfile.TemporaryDirectory() as folder:
        status_file = Path(folder) / "status"
        os.environ["PCDET_STATUS_FILE"] = str(status_file)
        status = _run_agent(status_file)
        if status_file.exists():
            return int(status_file.read_text() or status)
        return status


def _run_agent(status_file: Path) -> int:
    """Run torchrun, and turn its exceptions into an exit status."""
    logging.disable(logging.ERROR)  # the agent's reports on each exit; the ranks record those as incidents
    try:
        run.main(["--max-restarts=20", *sys.argv[1:]])
    except SignalException as error:  # also how a rank says that its error is not worth a restart
        return 128 + error.sigval
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        if failure.exitcode != 1 and not status_file.exists():
            message = f"error: rank {rank} died with exit status {failure.exitcode}, and no restart is left"
            print(message, file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
