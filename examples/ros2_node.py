"""A ROS 2 node that detects and tracks objects in a topic of clouds.

    python ros2_node.py --ros-args -p checkpoint:=best.pth -r points:=/velodyne_points

It publishes `detections` (vision_msgs/Detection3DArray) and `markers`, in the clouds' own frame.
"""

import rclpy
from rclpy.node import Node
from rclpy.qos import QoSProfile, ReliabilityPolicy
from rosidl_runtime_py import set_message_fields
from sensor_msgs.msg import PointCloud2
from vision_msgs.msg import Detection3DArray
from visualization_msgs.msg import MarkerArray

from pcdet.inference import Predictor, Tracker, cloud_from_message, detections_message, markers_message


class Detector(Node):
    """Answers each cloud with its tracked objects."""

    def __init__(self) -> None:
        super().__init__("pcdet")
        self.predictor = Predictor.from_checkpoint(self.declare_parameter("checkpoint", "best.pth").value)
        self.predictor.warm_up()
        self.tracker = Tracker(self.predictor.suggested_thresholds)
        self.last_stamp = -1
        self.detections = self.create_publisher(Detection3DArray, "detections", 10)
        self.markers = self.create_publisher(MarkerArray, "markers", 10)
        # Only the newest cloud waits, so that a slow model drops clouds instead of falling behind.
        newest_only = QoSProfile(depth=1, reliability=ReliabilityPolicy.BEST_EFFORT)
        self.create_subscription(PointCloud2, "points", self.on_cloud, newest_only)

    def on_cloud(self, message: PointCloud2) -> None:
        """Detect, track and publish."""
        stamp = message.header.stamp.sec * 10**9 + message.header.stamp.nanosec
        if stamp <= self.last_stamp:
            self.get_logger().warning("The clouds' time did not advance, so the tracks start again")
            self.tracker = Tracker(self.predictor.suggested_thresholds)
        self.last_stamp = stamp
        tracks = self.tracker.update(*self.predictor(cloud_from_message(message)), time=stamp / 1e9)

        detections = Detection3DArray()
        set_message_fields(detections, detections_message(tracks, message.header.frame_id, stamp))
        self.detections.publish(detections)
        markers = MarkerArray()
        set_message_fields(markers, markers_message(tracks, message.header.frame_id, stamp))
        self.markers.publish(markers)


if __name__ == "__main__":
    rclpy.init()
    rclpy.spin(Detector())
