"""Which scenes a split has."""

from collections.abc import Sequence
from pathlib import Path

from pcdet.errors import DataError
from pcdet.io.rows import read_rows

# The official splits of nuScenes (Caesar et al., 2020), as its devkit (Motional, Apache-2.0) lists them.
_SCENE_NUMBERS = {
    "train": """
        1-2 4-11 19-34 41-76 120-135 138-139 149-152 154-155 157-168 170-185 187-188 190-196 199-200 202-204 206-214
        218-220 222 224-264 283-306 315-318 321 323-324 328 347-386 388-403 405-408 410-459 461-465 467-469 471-472
        474-480 499-502 504-515 517-518 525-539 541-546 566 568 570-578 580 582-600 639-679 681 683-689 695-698
        700-701 703-719 726-728 730-731 733-741 744 746-747 749-752 757-765 767-769 786-787 789-792 803-806 808-813
        815-817 819-822 847-856 858 860-866 868-873 875-878 880 882-903 945 947 949 952-953 955-961 975-984 988-992
        994-1025 1044-1058 1074-1102 1104-1110""",
    "val": """
        3 12-18 35-36 38-39 92-110 221 268-278 329-332 344-346 519-524 552-565 625-627 629-630 632-638 770-771 775
        777-778 780-784 794-800 802 904-917 919-931 962-963 966-969 971-972 1059-1073""",
    "test": """
        77-91 111-119 140 142-148 265-266 279-282 307-314 333-343 481-498 547-551 601-604 606-624 827-831 833-842
        844-846 932-933 935-943 1026-1043""",
    "mini_train": "61 553 655 757 796 1077 1094 1100",
    "mini_val": "103 916",
}


def official_scenes(split: str) -> list[str]:
    """Return the scene names, such as `scene-0003`, of `train`, `val`, `test`, `mini_train` or `mini_val`."""
    scenes = []
    for span in _SCENE_NUMBERS[split].split():
        ends = [int(end) for end in span.split("-")]
        scenes += [f"scene-{number:04}" for number in range(ends[0], ends[-1] + 1)]
    return scenes


def split_scenes(split: str, version: str, folders: Sequence[Path]) -> list[str]:
    """Return a split's scene names, from the user's list if there is one, and otherwise the official ones.

    Args:
        split: Its name. `trainval` is `train` and `val` together.
        version: The version of the tables. In a mini version, `train` and `val` mean the mini splits.
        folders: Where to look for `ImageSets/<split>.txt` or `<split>.txt`, in this order.

    Raises:
        DataError: If there is no list, and no official split has this name.
    """
    candidates = []
    for folder in folders:
        candidates += [folder / "ImageSets" / f"{split}.txt", folder / f"{split}.txt"]
    for list_file in candidates:
        if list_file.is_file():
            return [" ".join(row.fields) for row in read_rows(list_file)]

    if split == "trainval":
        return split_scenes("train", version, folders) + split_scenes("val", version, folders)
    if version.endswith("mini") and split in ("train", "val"):
        return official_scenes(f"mini_{split}")
    if split not in _SCENE_NUMBERS:
        fix = "write it, with one scene name on each line"
        raise DataError("the split list is missing", path=candidates[0], fix=fix)
    return official_scenes(split)
