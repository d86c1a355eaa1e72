from pcdet.ops.self_check import SelfCheckWatcher, watching_self_checks  # RENAME: delete this file

__all__ = ["SelfCheckWatcher", "watching_self_checks"]
