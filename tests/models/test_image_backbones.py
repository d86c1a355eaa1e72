"""Swin and ResNet, and the pretrained weights that they start from."""

import itertools
import re
import sys

import pytest
import safetensors.torch
import torch

from harness.runs import same_tensors
from pcdet.errors import CheckpointError, PcdetError
from pcdet.io import weight_files
from pcdet.io.checkpoints import write_checkpoint
from pcdet.models import Layout
from pcdet.models.layers.window_attention import ShiftedWindows, WindowAttention
from pcdet.models.layout import ImageFormat
from pcdet.models.slots import REGISTRIES
from pcdet.ops import VoxelGrid
from pcdet.training.first_weights import load_first_weights

LAYOUT = Layout(("car",), VoxelGrid((0, 0, 0, 1, 1, 1), (1, 1, 1)), 4, images=ImageFormat((37, 50)))
SWIN = {"NAME": "SwinTransformer", "EMBED_DIMS": 4, "DEPTHS": [2, 2, 2, 2], "NUM_HEADS": [1, 2, 2, 4], "WINDOW_SIZE": 3}
RESNET = {"NAME": "ResNet", "DEPTH": 18, "BASE_CHANNELS": 4}


def build(block, weights=None, **keys):
    if weights:
        keys["INIT_CFG"] = {"checkpoint": str(weights)}
    return REGISTRIES["IMAGE_BACKBONE"].build(block | keys, "MODEL.IMAGE_BACKBONE", LAYOUT)


def randomised(module):
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    return module


@pytest.mark.parametrize(("height", "width", "shifted"), [(4, 7, False), (4, 7, True), (2, 3, True)])
def test_window_attention_equals_a_loop_over_tokens(height, width, shifted):
    attention = randomised(WindowAttention(4, 2, 3, 0, 0)).double()
    x = torch.randn(1, height, width, 4, dtype=torch.float64)
    padded = torch.nn.functional.pad(x, (0, 0, 0, -width % 3, 0, -height % 3))[0]
    query, key, value = attention.qkv(padded).unflatten(2, (3, 2, 2)).unbind(2)
    tokens = list(itertools.product(*map(range, padded.shape[:2])))

    expected = torch.zeros_like(x)
    for y, column in itertools.product(range(height), range(width)):
        # A shifted window ends at the map's edge, since what the roll brings in is masked.
        window = (y - shifted) // 3, (column - shifted) // 3
        others = [own for own in tokens if ((own[0] - shifted) // 3, (own[1] - shifted) // 3) == window]
        biases = [attention.relative_position_bias_table[5 * (y - a + 2) + column - b + 2] for a, b in others]
        logits = torch.stack([(query[y, column] * key[own]).sum(1) / 2**0.5 for own in others]) + torch.stack(biases)
        mixed = (logits.softmax(0)[..., None] * torch.stack([value[own] for own in others])).sum(0)
        expected[0, y, column] = attention.proj(mixed.flatten())
    torch.testing.assert_close(ShiftedWindows(attention, shifted)(x), expected)


@pytest.mark.parametrize("block", [SWIN, RESNET, RESNET | {"DEPTH": 50}])
def test_the_maps_are_as_the_layout_says(block):
    backbone = build(block, OUT_INDICES=[0, 2, 3])
    maps = backbone({"camera_images": torch.zeros(1, 2, 37, 50, 3, dtype=torch.uint8)})["image_features"]
    expected = [(2, channels, -(-37 // stride), -(-50 // stride)) for channels, stride in backbone.layout.image_levels]
    assert [own.shape for own in maps] == expected


def test_always_recomputing_changes_no_gradient():
    images, gradients = torch.randint(256, (1, 2, 37, 50, 3), dtype=torch.uint8), []
    for with_cp in (False, True):
        torch.manual_seed(0)
        backbone = build(SWIN, WITH_CP=with_cp, DROP_PATH_RATE=0.5)
        loss = sum(own.sin().sum() for own in backbone({"camera_images": images})["image_features"])
        gradients.append(torch.autograd.grad(loss, list(backbone.parameters())))
    torch.testing.assert_close(*gradients)


def as_classifier(state, style):
    """Our tensors as a classifier stores them: other names, and 2 x 2 cells stacked as (2 dx + dy) C + c."""
    stored = {"head.weight": torch.zeros(3)}
    for key, value in state.items():
        if key.startswith(("norm1", "norm2")) or key.endswith("index"):
            continue
        if ".downsample." in key:
            width = value.shape[-1] // 4
            value = value[..., [4 * c + 2 * dy + dx for dx in range(2) for dy in range(2) for c in range(width)]]
        key = key.replace("w_msa.", "").replace("norm3", "norm").replace("projection", "proj")
        if style == "torchvision":
            key = key.replace("ffn.layers.0.0", "mlp.0").replace("ffn.layers.1", "mlp.3")
            key = key.replace("patch_embed.proj", "features.0.0").replace("patch_embed.norm", "features.0.2")
            key = re.sub(r"stages.(\d).(\w+)", lambda m: f"features.{2 * int(m[1]) + 1 + (m[2] != 'blocks')}", key)
        else:
            key = (
                key.replace("ffn.layers.0.0", "mlp.fc1").replace("ffn.layers.1", "mlp.fc2").replace("stages", "layers")
            )
        if style == "timm":
            key = re.sub(r"(\d).downsample", lambda m: f"{int(m[1]) + 1}.downsample", key)
        stored[key] = value.contiguous()
    return stored


@pytest.mark.parametrize("style", ["microsoft", "timm", "torchvision", "detector"])
def test_swin_loads_every_projects_form(style, tmp_path):
    state, path = randomised(build(SWIN)).state_dict(), tmp_path / "a.pth"
    if style == "detector":
        torch.save({"state_dict": {f"backbone.{key}": own for key, own in state.items()}}, path)
    elif style == "timm":
        safetensors.torch.save_file(as_classifier(state, style), path := tmp_path / "a.safetensors")
    else:
        torch.save({"model": as_classifier(state, style)}, path)
    backbone = build(SWIN, path)
    summary = backbone.load_pretrained()
    differing = {key.split(".")[0] for key, own in backbone.state_dict().items() if not own.equal(state[key])}
    assert differing == (set() if style == "detector" else {"norm1", "norm2"})
    assert ("New: norm1.weight" in summary and "Not used: head.weight" in summary) == (style != "detector")


def test_bias_tables_of_another_window_are_resized(tmp_path):
    state = build(SWIN).state_dict()
    key = "stages.1.blocks.0.attn.w_msa.relative_position_bias_table"
    state[key] = torch.tensor([1.0, 2.0]).expand(25, 2)
    torch.save(state, tmp_path / "a.pth")
    backbone = build(SWIN, tmp_path / "a.pth", WINDOW_SIZE=5)
    backbone.load_pretrained()
    torch.testing.assert_close(backbone.state_dict()[key], torch.tensor([1.0, 2.0]).expand(81, 2))


def test_weights_come_by_name_from_the_hub(tmp_path, monkeypatch):
    state, asked = randomised(build(RESNET)).state_dict(), []
    safetensors.torch.save_file(state, tmp_path / "model.safetensors")
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *own: asked.append(own) or tmp_path / own[1])
    backbone = build(RESNET, "someone/resnet18.a1_in1k")
    backbone.load_pretrained()
    assert same_tensors(backbone.state_dict(), state)
    assert asked == [("someone/resnet18.a1_in1k", "model.safetensors")]

    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(PcdetError, match=r"pcdet\[hub\]"):
        weight_files.read_weights("someone/resnet18.a1_in1k")


def test_wrong_missing_and_damaged_weights_are_errors(tmp_path):
    torch.save(build(RESNET).state_dict(), tmp_path / "a.pth")
    (tmp_path / "b.safetensors").write_bytes(b"cut off")
    cases = {"a.pth": "missing or misshapen", "b.safetensors": "damaged", "c.pth": "weights are missing"}
    for name, message in cases.items():
        with pytest.raises(CheckpointError, match=message):
            build(RESNET, tmp_path / name, DEPTH=34).load_pretrained()


def test_a_run_reads_them_only_if_its_checkpoint_lacks_the_backbone_and_warns_of_frozen_noise(tmp_path, caplog):
    model = torch.nn.ModuleDict({"image_backbone": build(RESNET, tmp_path / "absent.pth", FROZEN_STAGES=1)})
    write_checkpoint(tmp_path / "whole.pth", {"model_state": model.state_dict()})
    load_first_weights(model, tmp_path / "whole.pth")
    with pytest.raises(CheckpointError, match=r"absent\.pth"):
        load_first_weights(model, None)
    assert "frozen" not in caplog.text
    load_first_weights(torch.nn.ModuleDict({"image_backbone": build(RESNET, FROZEN_STAGES=1)}), None)
    assert "image_backbone is frozen" in caplog.text
