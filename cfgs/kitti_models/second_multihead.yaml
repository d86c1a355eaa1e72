# SECOND with a head for each class.
_BASE_CONFIG_: second.yaml

MODEL:
  DENSE_HEAD:
    NAME: AnchorHeadMulti
    SHARED_CONV_NUM_FILTER: 64
    RPN_HEAD_CFGS: [{HEAD_CLS_NAME: [Car]}, {HEAD_CLS_NAME: [Pedestrian]}, {HEAD_CLS_NAME: [Cyclist]}]
    ANCHOR_GENERATOR_CONFIG:
      - {class_name: Car, anchor_sizes: [[3.9, 1.6, 1.56]], anchor_bottom_heights: [-1.6],
         matched_threshold: 0.6, unmatched_threshold: 0.45}
      - {class_name: Pedestrian, anchor_sizes: [[0.8, 0.6, 1.73]], anchor_bottom_heights: [-1.6],
         matched_threshold: 0.5, unmatched_threshold: 0.35}
      - {class_name: Cyclist, anchor_sizes: [[1.76, 0.6, 1.73]], anchor_bottom_heights: [-1.6],
         matched_threshold: 0.5, unmatched_threshold: 0.35}
  POST_PROCESSING:
    NMS_CONFIG: {MULTI_CLASSES_NMS: true, NMS_THRESH: 0.1}
