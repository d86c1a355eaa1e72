"""What all image backbones share: normalising the images, freezing stages, and starting from pretrained weights."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from pydantic import Field, NonNegativeInt
from torch import Tensor, nn

from pcdet.config import settings as config
from pcdet.errors import CheckpointError, ConfigError, first_few
from pcdet.io.weight_files import read_weights
from pcdet.models.batch import Batch
from pcdet.models.component import Component
from pcdet.models.layout import Layout, Stage
from pcdet.ops.transfers import constant


class InitSettings(config.LowerCaseSettings):
    """Where an image backbone's first weights come from."""

    type: Literal["Pretrained"] = "Pretrained"
    """There is one way to start."""
    checkpoint: str
    """A `.pth` or `.safetensors` file, or the name of a model on Hugging Face, such as `timm/resnet50.a1_in1k`."""


class ImageBackboneSettings(config.Settings):
    """The keys that all image backbones have."""

    out_indices: tuple[NonNegativeInt, ...] = Field(default=(1, 2, 3), min_length=1)
    """The stages whose maps go to the neck, counted from 0. Their strides are 4, 8, 16 and 32 pixels."""
    frozen_stages: int = Field(default=-1, ge=-1)
    """With 0 the stem does not learn, and with n the first n stages do not either. They stay in evaluation mode."""
    init_cfg: InitSettings | None = None
    """The weights that a new run starts from. They are not read when a run resumes, or for a trained checkpoint."""


class ImageBackbone(Component):
    """Turns `camera_images` into `image_features`: `[B * cameras, C, h, w]` for each of OUT_INDICES.

    Args:
        settings: The backbone's block.
        layout: The layout of its input.
        widths: The channels of each stage.
    """

    needs = ("camera_images",)
    gives = ("image_features",)

    def __init__(self, settings: ImageBackboneSettings, layout: Layout, widths: Sequence[int]) -> None:
        indices = settings.out_indices
        if list(indices) != sorted(set(indices)) or indices[-1] != len(widths) - 1:
            problem = f"MODEL.IMAGE_BACKBONE.OUT_INDICES is {list(indices)}, and the backbone has {len(widths)} stages"
            raise ConfigError(problem, fix=f"list rising numbers that end with {len(widths) - 1}, or use fewer stages")
        super().__init__(layout.replace(image_levels=tuple(Stage(widths[index], 4 << index) for index in indices)))
        self.settings = settings
        self._format = layout.needed_images(type(self).__name__)

    def forward(self, batch: Batch) -> Batch:
        # Contiguous, because a CPU's BatchNorm loses precision on channels-last maps with many equal cells.
        images = batch["camera_images"].flatten(0, 1).permute(0, 3, 1, 2).contiguous()
        images = images.to(next(self.parameters()).dtype) / 255
        mean, std = constant([self._format.mean, self._format.std], like=images)[..., None, None]
        batch["image_features"] = self.extract((images - mean) / std)
        return batch

    def extract(self, images: Tensor) -> list[Tensor]:
        """From normalised images `[N, 3, H, W]` to the maps of OUT_INDICES."""
        raise NotImplementedError

    def parts(self) -> list[nn.Module]:
        """The stem, and then each stage."""
        raise NotImplementedError

    def in_our_names(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """Pick this backbone's tensors from another project's file, and give them our names and layouts."""
        raise NotImplementedError

    def may_lack(self, key: str) -> bool:
        """Whether pretrained weights can do without a tensor."""
        return key.endswith("num_batches_tracked")

    def freeze(self) -> None:
        """Apply FROZEN_STAGES. A subclass calls this once it has its layers."""
        for part in self._frozen_parts():
            part.requires_grad_(False)
        self.train()

    def train(self, mode: bool = True) -> "ImageBackbone":
        super().train(mode)
        for part in self._frozen_parts():
            part.eval()
        return self

    def load_pretrained(self) -> str:
        """Load the weights of INIT_CFG, and return a line for the log that says what was loaded.

        Raises:
            CheckpointError: If they cannot be read, or any that matters is missing or of another shape.
        """
        assert self.settings.init_cfg is not None
        source = self.settings.init_cfg.checkpoint
        stored = self.in_our_names(read_weights(source))
        wanted = self.state_dict()
        fitting = {key: stored[key] for key in wanted if key in stored and stored[key].shape == wanted[key].shape}
        lacking = [key for key in wanted if key not in fitting and not self.may_lack(key)]
        if lacking:
            problem = f"{len(lacking)} tensors of {type(self).__name__} are missing or misshapen: {first_few(lacking)}"
            raise CheckpointError(problem, path=Path(source), fix="give weights of this backbone, in this size")
        self.load_state_dict(wanted | fitting)

        learned = [key for key, _ in self.named_parameters()]
        new = [key for key in learned if key not in fitting]
        summary = f"Loaded {len(learned) - len(new)} of the image backbone's {len(learned)} weights from {source}"
        if new:
            summary += f". New: {first_few(new)}"
        if unused := [key for key in stored if key not in wanted]:
            summary += f". Not used: {first_few(unused)}"
        return summary

    def _frozen_parts(self) -> list[nn.Module]:
        return self.parts()[: self.settings.frozen_stages + 1]


def below_prefix(weights: dict[str, Tensor], first_keys: Sequence[str]) -> dict[str, Tensor]:
    """A backbone's tensors in a file that may hold a whole detector, without a prefix such as `backbone.`.

    `first_keys` are the names that its first tensor can have. Blocks reuse those, so the shortest prefix counts.
    """
    prefixes = [key.removesuffix(first) for key in weights for first in first_keys if f".{key}".endswith(f".{first}")]
    prefix = min(prefixes, key=len, default="")
    return {key.removeprefix(prefix): value for key, value in weights.items() if key.startswith(prefix)}
