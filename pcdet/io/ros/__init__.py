"""ROS messages and recordings. Only the recordings need a library, and nothing needs ROS."""
