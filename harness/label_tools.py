"""Saves known boxes as each labelling tool would, by the tool's own formulas and with none of pcdet's writers.

An exporter takes a folder and a list of frames, each `[M, 7]` boxes of the class `Car`. It writes the label files, and
returns the paths at which the scans belong. A box's row is its track id.
"""

import json
import math
import pickle
import uuid
from functools import partial

import numpy as np
from scipy.spatial.transform import Rotation

# A camera that is turned by 40 degrees, and looks 10 degrees down.
_LOOKING_AHEAD = np.array([[0, -1, 0], [0, 0, -1], [1, 0, 0]])
CAMERA_ROTATION = _LOOKING_AHEAD @ Rotation.from_euler("ZY", [40, 10], degrees=True).as_matrix().T
CAMERA_FROM_LIDAR = np.vstack([np.column_stack([CAMERA_ROTATION, [0.1, -0.2, 0.3]]), [0, 0, 0, 1]])
PROJECTION = "700 0 640 0 0 700 360 0 0 0 1 0"


def save(path, content):
    """Text as it is, and anything else as JSON."""
    if not isinstance(content, str):
        content = json.dumps(content)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content, encoding="utf-8")


def xyz(*values):
    return dict(zip("xyz", map(float, values), strict=True))


def line(*values):
    return " ".join(map(str, values)) + "\n"


def save_scan(path, points):
    """In the format of its suffix, `.bin` or `.pcd`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    values = np.column_stack([points, np.linspace(0, 1, len(points))]).astype("<f4")
    header = f"FIELDS x y z intensity\nSIZE 4 4 4 4\nTYPE F F F F\nPOINTS {len(points)}\nDATA binary\n"
    path.write_bytes(header.encode() * (path.suffix == ".pcd") + values.tobytes())


def points_around(boxes, rng):
    """Level ground at the height of the first box's bottom, and points that fill each box."""
    ground_height = boxes[0, 2] - boxes[0, 5] / 2
    parts = [np.column_stack([rng.uniform(-30, 30, (1500, 2)), np.full(1500, ground_height)])]
    for box in boxes:
        inside = rng.uniform(-0.49, 0.49, (200, 3)) * box[3:6]
        parts.append(Rotation.from_euler("z", box[6]).apply(inside) + box[:3])
    return np.concatenate(parts)


def parked_cars(rng, count=3):
    """`[count, 7]` on the ground at z = -1.7, apart from each other."""
    centres = np.column_stack([8 * np.arange(1, count + 1) - 16, rng.uniform(-15, 15, count), np.full(count, -0.95)])
    return np.column_stack([centres, np.tile([4.4, 1.8, 1.5], (count, 1)), rng.uniform(-3.1, 3.1, count)])


def export(exporter, root, frames, with_points=True):
    """Write a whole project."""
    rng = np.random.default_rng(0)
    for scan, boxes in zip(exporter(root, frames), frames, strict=True):
        save_scan(scan, points_around(boxes, rng) if with_points else np.zeros((1, 3)))
    return root


def _each_frame(root, frames, scan, label, content):
    for number, boxes in enumerate(frames):
        save(root / label.format(number), content(boxes))
    return [root / scan.format(number) for number in range(len(frames))]


def text(root, frames):
    return _each_frame(root, frames, "points/{}.pcd", "labels/{}.txt", lambda b: "".join(line(*x, "Car") for x in b))


def sustechpoints(root, frames):
    """Every other box is upside down. Under Rx Ry Rz that negates its stored angle."""

    def record(row, box):
        rotation = xyz(math.pi, 0, -box[6]) if row % 2 else xyz(0, 0, box[6])
        pose = {"position": xyz(*box[:3]), "scale": xyz(*box[3:6]), "rotation": rotation}
        return {"obj_id": row, "obj_type": "Car", "psr": pose}

    return _each_frame(root, frames, "lidar/{}.pcd", "label/{}.json", lambda b: [record(*x) for x in enumerate(b)])


def _label_cloud(root, frames, suffix, content, setting, version):
    if version is not None:
        save(root / "labels/_classes.json", {"format": setting, "created_with": {"version": version}})
    return _each_frame(root, frames, "pointclouds/{}.pcd", "labels/{}" + suffix, content)


def label_cloud_centroid(root, frames, setting, version="1.1.1"):
    def record(box):
        angle = math.remainder(box[6], 2 * math.pi) if setting == "centroid_rel" else math.degrees(box[6]) % 360
        size = {"length": box[3], "width": box[4], "height": box[5]}
        return {"name": "Car", "centroid": xyz(*box[:3]), "dimensions": size, "rotations": xyz(0, 0, angle)}

    return _label_cloud(root, frames, ".json", lambda b: {"objects": list(map(record, b))}, setting, version)


def label_cloud_vertices(root, frames):
    signs = np.array([[x, y, z] for z in (-1, 1) for x, y in ((-1, -1), (-1, 1), (1, 1), (1, -1))])

    def record(box):
        corners = Rotation.from_euler("z", box[6]).apply(signs * box[3:6] / 2) + box[:3]
        return {"name": "Car", "vertices": corners.tolist()}

    return _label_cloud(root, frames, ".json", lambda b: {"objects": list(map(record, b))}, "vertices", "1.1.1")


def label_cloud_lines(root, frames, numbers, setting, version, calibrated=False):
    if calibrated:
        for number in range(len(frames)):
            save(root / f"calib/{number}.txt", calibration())

    def content(boxes):
        return "".join(line("Car", *[0] * 7, *numbers(*box)) for box in boxes)

    return _label_cloud(root, frames, ".txt", content, setting, version)


def _hwl(x, y, z, length, width, height, heading):
    return height, width, length, x, y, z, heading


def _lwh(x, y, z, length, width, height, heading):
    return length, width, height, x, y, z, heading


def _calibrated(x, y, z, length, width, height, heading):
    return height, width, length, *(CAMERA_FROM_LIDAR @ [x, y, z - height / 2, 1])[:3], math.pi / 2 - heading


def _uncalibrated(x, y, z, length, width, height, heading):
    return height, width, length, -y, z + 2.3, x, math.pi / 2 - heading


def calibration(rectification="R0_rect:", motion="Tr_velo_to_cam:", projection="P2:"):
    lines = (
        line(projection, PROJECTION),
        line(rectification, *np.eye(3).flat),
        line(motion, *CAMERA_FROM_LIDAR[:3].flat),
    )
    return "".join(lines)


def camera_box(box):
    """KITTI's height, width, length, location and rotation_y."""
    right, _, ahead = CAMERA_ROTATION @ [math.cos(box[6]), math.sin(box[6]), 0]
    return [*_calibrated(*box)[:6], math.atan2(-ahead, right)]


def kitti_line(box, before=(), after=()):
    return line(*before, "Car", 0, 0, 0, 5, 5, 90, 90, *camera_box(box), *after)


def kitti(root, frames):
    _each_frame(root, frames, "", "calib/{}.txt", lambda _: calibration())
    return _each_frame(root, frames, "velodyne/{}.bin", "label_2/{}.txt", lambda b: "".join(map(kitti_line, b)))


def waymo_as_kitti(root, frames):
    """Each camera has a calibration and some of the labels, and `label_all` adds its number to each line."""
    others = line("P2:", *range(12)) + line("Tr_velo_to_cam_2:", *np.eye(3, 4).flat)
    content = others + calibration(motion="Tr_velo_to_cam_0:", projection="P0:")
    _each_frame(root, frames, "", "calib/{}.txt", lambda _: content)
    for camera in (0, 2):
        _each_frame(root, frames, "", f"label_{camera}/{{}}.txt", lambda boxes: kitti_line(boxes[0]))

    def all_lines(boxes):
        return "".join(kitti_line(box, after=[0]) for box in boxes)

    return _each_frame(root, frames, "velodyne/{}.bin", "label_all/{}.txt", all_lines)


def kitti_tracking(root, frames):
    save(root / "calib/0006.txt", calibration("R_rect", "Tr_velo_cam"))
    lines = [line(0, -1, "DontCare", -1, -1, -10, 1, 1, 9, 9, -1000, -1000, -1000, -10, -1, -1, -1)]
    for number, boxes in enumerate(frames):
        lines += [kitti_line(box, before=[number, row]) for row, box in enumerate(boxes)]
    save(root / "label_02/0006.txt", "".join(lines))
    return [root / f"velodyne/0006/{number:06}.bin" for number in range(len(frames))]


def _supervisely_figures(boxes, key, faces_y):
    figures = []
    for row, box in enumerate(boxes):
        size = xyz(box[4], box[3], box[5]) if faces_y else xyz(*box[3:6])
        rotation = xyz(0, 0, box[6] - faces_y * math.pi / 2)
        geometry = {"position": xyz(*box[:3]), "dimensions": size, "rotation": rotation}
        figures.append({"key": key(1000 + row), "objectKey": key(row), "geometry": geometry})
    return figures


def _hex_key(number):
    return uuid.UUID(int=number).hex


def supervisely(root, frames, key=_hex_key, faces_y=True):
    def content(boxes):
        objects = [{"key": key(row), "classTitle": "Car"} for row in range(len(boxes))]
        return {"objects": objects, "figures": _supervisely_figures(boxes, key, faces_y)}

    return _each_frame(root, frames, "ds0/pointcloud/{}.pcd", "ds0/ann/{}.pcd.json", content)


def supervisely_episode(root, frames):
    objects = [{"key": _hex_key(row), "classTitle": "Car"} for row in range(max(map(len, frames)))]
    figures = [{"index": n, "figures": _supervisely_figures(boxes, _hex_key, True)} for n, boxes in enumerate(frames)]
    save(root / "drive/annotation.json", {"objects": objects, "frames": figures})
    return [root / f"drive/pointcloud/{number}.pcd" for number in range(len(frames))]


def tracklets(root, frames, along_xyz, tag_order="hwl", exported=True, suffix=".pcd"):
    """An export's tracklets begin with a pose that fills a gap. KITTI's own are truncated, and no gaps."""
    items = []
    for number, boxes in enumerate(frames):
        for box in boxes:
            size = dict(zip(along_xyz, box[3:6], strict=True))
            tags = "".join(f"<{tag}>{size[tag]}</{tag}>" for tag in tag_order)
            z = box[2] if exported else box[2] - box[5] / 2
            pose = f"<item><tx>{box[0]}</tx><ty>{box[1]}</ty><tz>{z}</tz><rx>0</rx><ry>0</ry><rz>{box[6]}</rz>"
            marked = pose + "<occlusion>-1</occlusion><truncation>2</truncation></item>"
            poses = f"{marked}{pose}</item>" if exported else marked
            first = f"<first_frame>{number - exported}</first_frame>"
            items.append(f"<item><objectType>Car</objectType>{tags}{first}<poses>{poses}</poses></item>")
    save(root / "tracklet_labels.xml", f"<archive><tracklets>{''.join(items)}</tracklets></archive>")
    if exported:
        save(root / "frame_list.txt", "".join(line(number, f"{number:06}") for number in range(len(frames))))
    return [root / f"velodyne_points/data/{number:06}{suffix}" for number in range(len(frames))]


def xtreme1(root, frames):
    def content(boxes):
        objects = [{"type": "2D_RECT", "className": "Car", "contour": {"points": []}}]
        for row, box in enumerate(boxes):
            contour = {"center3D": xyz(*box[:3]), "size3D": xyz(*box[3:6]), "rotation3D": xyz(0, 0, box[6])}
            objects.append({"type": "3D_BOX", "className": "Car", "trackId": row, "contour": contour})
        return [{"sourceName": "a model", "objects": objects[:2]}, {"sourceName": "Ground Truth", "objects": objects}]

    return _each_frame(root, frames, "lidar_point_cloud_0/{}.pcd", "result/{}.json", content)


def openlabel_for_each_scan(root, frames):
    """With quaternions, and the class beside a single cuboid."""

    def record(box):
        values = [*box[:3], 0, 0, math.sin(box[6] / 2), math.cos(box[6] / 2), *box[3:6]]
        return {"object_data": {"type": "Car", "cuboid": {"val": values}}}

    def content(boxes):
        return {"openlabel": {"frames": {"77": {"objects": dict(enumerate(map(record, boxes)))}}}}

    return _each_frame(root, frames, "point_clouds/south/{}.pcd", "labels_point_clouds/south/{}.json", content)


def openlabel_recording(root, frames):
    """With Euler angles in the world's system, through which the vehicle moves. The LiDAR is turned on it."""
    on_vehicle = {"quaternion": Rotation.from_euler("z", 0.5).as_quat().tolist(), "translation": [1, 0, 2]}
    content = {
        "coordinate_systems": {
            "world": {"parent": ""},
            "vehicle": {"parent": "world"},
            "roof": {"parent": "vehicle", "pose_wrt_parent": on_vehicle},
        },
        "objects": {row: {"type": "Car"} for row in range(max(map(len, frames)))},
        "frames": {},
    }
    for number, boxes in enumerate(frames):
        objects = {}
        for row, box in enumerate(boxes):
            centre = Rotation.from_euler("z", 0.5).apply(box[:3]) + np.array([1 + 10 * number, 0, 2])
            cuboid = {"val": [*centre, 0, 0, box[6] + 0.5, *box[3:6]], "coordinate_system": "world"}
            objects[row] = {"object_data": {"cuboid": [cuboid]}}
        motion = {"euler_angles": [0, 0, 0], "translation": [10 * number, 0, 0]}
        properties = {
            "streams": {"roof": {"uri": f"C:\\drive\\scan_{number}.pcd"}},
            "transforms": {"odometry": {"src": "vehicle", "dst": "world", "transform_src_to_dst": motion}},
        }
        content["frames"][900 - number] = {"frame_properties": properties, "objects": objects}
    save(root / "drive.json", {"openlabel": content})
    return [root / f"scans/scan_{number}.pcd" for number in range(len(frames))]


def mmdet3d(root, frames, data_set, numbers):
    """The last frame is for validation."""
    entries = []
    for number, boxes in enumerate(frames):
        instances = [{"bbox_3d": numbers(box), "bbox_label_3d": 1} for box in boxes]
        instances.append({"bbox_3d": [1] * 7, "bbox_label_3d": -1})
        images = {"CAM2": {"lidar2cam": CAMERA_FROM_LIDAR.tolist()}} if data_set == "kitti" else {}
        entries.append({"lidar_points": {"lidar_path": f"{number}.bin"}, "instances": instances, "images": images})
    metainfo = {"dataset": data_set, "categories": {"Tree": 0, "Car": 1}}
    root.mkdir(parents=True, exist_ok=True)
    for split, data_list in {"train": entries[:-1], "val": entries[-1:], "trainval": entries}.items():
        (root / f"my_infos_{split}.pkl").write_bytes(pickle.dumps({"metainfo": metainfo, "data_list": data_list}))
    return [root / f"points/{number}.bin" for number in range(len(frames))]


def _in_camera(box):
    height, width, length, x, y, z, rotation_y = camera_box(box)
    return [x, y, z, length, height, width, rotation_y]


def _on_its_bottom(box):
    return [box[0], box[1], box[2] - box[5] / 2, *box[3:]]


_untransformed = partial(label_cloud_lines, setting="kitti_untransformed")

# Projects whose files tell their format, under its name and a remark.
EVIDENT = {
    "text": text,
    "sustechpoints": sustechpoints,
    "labelcloud_centroid_abs": partial(label_cloud_centroid, setting="centroid_abs"),
    "labelcloud_centroid_rel": partial(label_cloud_centroid, setting="centroid_rel"),
    "labelcloud_vertices": label_cloud_vertices,
    "labelcloud_kitti": partial(
        label_cloud_lines, numbers=_calibrated, setting="kitti", version="1.1.1", calibrated=True
    ),
    "labelcloud_kitti_uncalibrated": partial(label_cloud_lines, numbers=_uncalibrated, setting="kitti", version=""),
    "labelcloud_kitti_untransformed": partial(_untransformed, numbers=_hwl, version="1.1.0"),
    "labelcloud_kitti_untransformed_lwh": partial(_untransformed, numbers=_lwh, version="1.0.1"),
    "kitti": kitti,
    "kitti from Waymo": waymo_as_kitti,
    "kitti_tracking": kitti_tracking,
    "supervisely": supervisely,
    "cvat_supervisely": partial(supervisely, key=lambda number: str(uuid.UUID(int=number)), faces_y=False),
    "supervisely_episode": supervisely_episode,
    "cvat_tracklets": partial(tracklets, along_xyz="whl", tag_order="whl", suffix=".bin"),
    "kitti_tracklets": partial(tracklets, along_xyz="lwh", exported=False),
    "xtreme1": xtreme1,
    "openlabel for each scan": openlabel_for_each_scan,
    "openlabel for a recording": openlabel_recording,
    "mmdet3d": partial(mmdet3d, data_set="nuscenes", numbers=list),
    "mmdet3d_camera": partial(mmdet3d, data_set="kitti", numbers=_in_camera),
}
# Those where only the points do.
AMBIGUOUS = {
    "labelcloud_centroid_rel": partial(label_cloud_centroid, setting="centroid_rel", version=None),
    "labelcloud_kitti_uncalibrated": partial(label_cloud_lines, numbers=_uncalibrated, setting="kitti", version=None),
    "labelcloud_kitti_untransformed": partial(_untransformed, numbers=_hwl, version=None),
    "labelcloud_kitti_untransformed_lwh": partial(_untransformed, numbers=_lwh, version=None),
    "cvat_tracklets": partial(tracklets, along_xyz="whl"),
    "datumaro_tracklets": partial(tracklets, along_xyz="hwl"),
    "mmdet3d": partial(mmdet3d, data_set="mine", numbers=list),
    "mmdet3d_bottom": partial(mmdet3d, data_set="mine", numbers=_on_its_bottom),
}


def assert_same_boxes(found, expected, tolerance=1e-3):
    """Headings may differ by whole turns."""
    differences = np.array(found, float) - expected
    differences[:, 6] = (differences[:, 6] + math.pi) % (2 * math.pi) - math.pi
    np.testing.assert_allclose(differences, 0, atol=tolerance)
