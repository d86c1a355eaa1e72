"""`python -m pcdet`, which is the `pcdet` command."""

from pcdet.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
