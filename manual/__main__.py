"""Writes the reference pages that are kept in `docs/reference/`. `make reference` runs this."""

from pathlib import Path

from manual import config_keys, flags

FOLDER = Path(__file__).parents[1] / "docs" / "reference"


def pages() -> dict[Path, str]:
    """The text that each generated page should have."""
    return {FOLDER / "config-keys.md": config_keys.page(), FOLDER / "flags.md": flags.page()}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, "utf-8")
