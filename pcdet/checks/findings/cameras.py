"""Checks of the camera images and their calibrations."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from pcdet.checks.findings.finding import Finding
from pcdet.checks.survey import ScanFacts
from pcdet.errors import counted, first_few

_CALIBRATION_FIX = (
    "the extrinsics must lead from the LiDAR to a camera with x right, y down and z ahead, and the intrinsics be in "
    "the stored image's pixels; check_cameras.png shows where the points land"
)


def blind_cameras(scans: Sequence[ScanFacts]) -> Iterator[Finding]:
    """A calibration that puts no point in its image. In a few frames, that may be a view of the sky."""
    frame_counts = Counter[tuple[str, str]]()  # by the camera's name and its calibration's file
    blind: dict[str, list[tuple[str, str]]] = defaultdict(list)  # each name's files and frames
    for scan in scans:
        for camera in scan.cameras:
            if camera.error is None and scan.num_points:
                frame_counts[camera.name, camera.calibration] += 1
                if camera.num_points == 0:
                    blind[camera.name].append((camera.calibration, scan.frame_id))

    for name, cases in blind.items():
        files = Counter(file for file, _ in cases)
        is_serious = any(2 * count >= frame_counts[name, file] for file, count in files.items())
        text = f"the calibration of the camera {name} puts no point in its image, in {counted(len(cases), 'frame')}"
        if any(files):
            text = f"{first_few(list(files))}: {text}"
        yield Finding("blind_camera", is_serious, text, _CALIBRATION_FIX, [frame_id for _, frame_id in cases])


def unreadable_images(scans: Sequence[ScanFacts]) -> Iterator[Finding]:
    """Images that are missing, or whose header is damaged."""
    errors = [(scan.frame_id, camera.error) for scan in scans for camera in scan.cameras if camera.error is not None]
    if errors:
        _, first = errors[0]
        text = f"{counted(len(errors), 'image')} cannot be read, and the frames are used without: {first}"
        frames = list(dict.fromkeys(frame_id for frame_id, _ in errors))
        yield Finding("unreadable_images", True, text, "restore them, or correct CAMERA_CONFIG.CAMERAS", frames)
