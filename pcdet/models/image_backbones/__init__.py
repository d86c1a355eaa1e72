"""The components for camera images: the slots IMAGE_BACKBONE and NECK."""

from pcdet.models.image_backbones import necks, resnet, swin  # noqa: F401  (they register)
