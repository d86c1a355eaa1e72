"""The fully connected layers that end a second stage, in the forms that checkpoints have."""

from torch import Tensor, nn

from pcdet.config.settings import Widths
from pcdet.models.layers.blocks import fully_connected
from pcdet.models.roi_heads.roi_head import RoIPrediction
from pcdet.models.roi_heads.settings import RefiningHeadSettings


def initialise(*stacks: nn.Module, last_std: float | None = None) -> None:
    """Draw Xavier's normal weights and zero the biases.

    Args:
        *stacks: Modules whose linear layers and dense convolutions are drawn anew.
        last_std: The standard deviation of the very last layer's weights. A small one makes a new head start by
            changing little.
    """
    layers: list[nn.Linear | nn.Conv1d | nn.Conv2d] = []
    for stack in stacks:
        layers += [module for module in stack.modules() if isinstance(module, nn.Linear | nn.Conv1d | nn.Conv2d)]
    for layer in layers:
        nn.init.xavier_normal_(layer.weight)
        if layer.bias is not None:
            nn.init.zeros_(layer.bias)
    if last_std:
        nn.init.normal_(layers[-1].weight, std=last_std)


def output_stack(in_channels: int, widths: Widths, out_channels: int, dropout: float) -> nn.Sequential:
    """Layers on `[N, C, 1]`, with a dropout after the first block only, as checkpoints number the layers."""
    stack = fully_connected(in_channels, widths[:1], as_conv=True)
    stack.append(nn.Dropout(dropout))
    stack.extend(fully_connected(widths[0], widths[1:], as_conv=True))
    stack.append(nn.Conv1d(widths[-1], out_channels, 1))
    return stack


class ScoreAndBox(nn.Module):
    """Two stacks of linear layers, for a RoI's score and its box.

    A head inherits them instead of holding them, because checkpoints have their keys directly under the head's.
    """

    def add_outputs(self, in_channels: int, settings: RefiningHeadSettings) -> None:
        """Create the layers, after whatever layers the module has so far."""
        self.cls_fc_layers = fully_connected(in_channels, settings.cls_fc, settings.dp_ratio)
        self.cls_pred_layer = nn.Linear(settings.cls_fc[-1], 1)
        self.reg_fc_layers = fully_connected(in_channels, settings.reg_fc, settings.dp_ratio)
        self.reg_pred_layer = nn.Linear(settings.reg_fc[-1], 7)
        initialise(self.cls_fc_layers, self.cls_pred_layer, last_std=0.01)
        initialise(self.reg_fc_layers, self.reg_pred_layer, last_std=0.001)

    def predict(self, features: Tensor) -> RoIPrediction:
        """Predict from `[B * R, in_channels]`."""
        logits = self.cls_pred_layer(self.cls_fc_layers(features))
        codes = self.reg_pred_layer(self.reg_fc_layers(features))
        return RoIPrediction(logits, codes)
