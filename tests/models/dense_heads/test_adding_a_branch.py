"""A branch that a user defines through public names, and adds to each head with a YAML."""

import copy
import json

import pytest
import torch

from harness.runs import ROOT
from harness.shrunk import shrunk
from pcdet.config.settings import UnknownKeyWarning
from pcdet.errors import ConfigError
from pcdet.models.dense_heads import Branch, register_branch
from pcdet.training import GuardedStep, GuardSettings

pytestmark = pytest.mark.filterwarnings("error::pcdet.config.settings.UnknownKeyWarning")

CENTERPOINT = "cbgs_dyn_pp_centerpoint"
VOXELNEXT = "cbgs_voxel0075_voxelnext"
DOUBLE_FLIP = "cbgs_voxel0075_voxelnext_doubleflip"
TRANSFUSION = "transfusion_lidar"
every_head = pytest.mark.parametrize("base", [CENTERPOINT, VOXELNEXT, TRANSFUSION])


@register_branch("quality")
class Quality(Branch):
    """Learns how near its box's centre is to the object's, and weighs the scores by that."""

    class Settings(Branch.Settings):
        weight: float = 1.0
        exponents: tuple[float, ...] = (0.5,) * 10

    channels = 1
    head_keys = {"POST_PROCESSING.QUALITY_EXPONENTS": "exponents"}  # noqa: RUF012

    def losses(self, output, matched):
        distance = (matched.boxes[..., :3] - matched.gt_boxes[..., :3]).norm(dim=-1)
        error = output[..., 0].sigmoid() - (-distance.detach()).exp()
        return {"quality_loss": self.settings.weight * error.abs(), "distance_loss": distance}

    def rescore(self, output, scores, labels):
        exponent = scores.new_tensor(self.settings.exponents)[labels - 1]
        return scores ** (1 - exponent) * output[:, 0].sigmoid() ** exponent

    def fields(self, output, boxes):
        return {"pred_qualities": output[:, 0].sigmoid()}


@register_branch("stride")
class Stride(Branch):
    """A vector on the ground, which starts at (3, 4) everywhere. Its target is the object's length and label."""

    channels = 2

    def initialise(self, layers):
        *_, weight, bias = layers.parameters()
        torch.nn.init.zeros_(weight)
        bias.data = torch.tensor([3.0, 4.0])

    def losses(self, output, matched):
        return {"stride_loss": (output[..., 0] - matched.gt_boxes[..., 3]).abs() + output[..., 1] * matched.labels}

    def fields(self, output, boxes):
        return {"pred_strides": output}

    def unmirror(self, output, signs):
        return output * output.new_tensor(signs)


@pytest.fixture
def build(tmp_path):
    """The shipped model `base` with these entries in `HEAD_DICT`, and its maker of batches."""

    def build(base, branches, **head_keys):
        head = {"SEPARATE_HEAD_CFG": {"HEAD_DICT": branches}, **head_keys}
        base_path = ROOT / "cfgs" / "nuscenes_models" / f"{base}.yaml"
        path = tmp_path / "model.yaml"
        path.write_text(f"_BASE_CONFIG_: {base_path}\nMODEL:\n  DENSE_HEAD: {json.dumps(head)}\n")
        return shrunk(path)

    return build


def terms_named(terms, prefix):
    return [term.item() for name, term in terms.items() if name.startswith(prefix)]


@every_head
def test_its_loss_is_the_mean_over_the_objects(build, base):
    groups = {} if base == TRANSFUSION else {"CLASS_NAMES_EACH_HEAD": None}
    model, make_batch = build(base, {"stride": {}}, **groups)
    batch = make_batch((300, 5), (200, 2))
    total, terms, _ = model(batch)

    objects = batch["gt_boxes"][batch["gt_boxes"][..., -1] > 0]
    expected = ((3 - objects[:, 3]).abs() + 4 * objects[:, -1]).mean()
    assert terms_named(terms, "stride_loss") == [pytest.approx(expected.item())]
    parts = [term for name, term in terms.items() if name != "rpn_loss"]
    assert total["loss"].item() == pytest.approx(sum(parts).item())


@pytest.mark.parametrize("base", [CENTERPOINT, TRANSFUSION])
def test_a_split_batch_has_the_whole_ones_gradient(build, base):
    model, make_batch = build(base, {"quality": {"weight": 1000}})
    batch = make_batch((300, 5), (100, 0), (200, 1))
    # In float64, and with the batch's own statistics, rounding decides none of TransFusion's peaks and matches.
    batch |= {key: batch[key].double() for key in ("points", "voxels", "gt_boxes") if key in batch}
    norms = [module for module in model.modules() if hasattr(module, "running_mean")]
    for norm in norms:
        norm.momentum = 1
    model.double()(batch)
    for norm in norms:
        norm.eval()

    def gradients(frames_per_pass):
        trained = copy.deepcopy(model)
        step = GuardedStep(
            trained, torch.optim.SGD(trained.parameters()), GuardSettings(frames_per_pass=frames_per_pass)
        )
        assert step(batch).frames == 3
        return {name: parameter.grad for name, parameter in trained.named_parameters()}

    whole = gradients(None)
    assert any(gradient.any() for name, gradient in whole.items() if ".quality." in name)
    torch.testing.assert_close(gradients(2), whole, rtol=1e-5, atol=1e-6)


@every_head
@torch.no_grad()
def test_it_corrects_the_scores_and_adds_a_field(build, base):
    exponents = torch.linspace(0.1, 1, 10)
    selection = {} if base == TRANSFUSION else {"NMS_CONFIG": {"NMS_THRESH": 1}, "MAX_OBJ_PER_SAMPLE": 5}

    def detections(exponents):
        torch.manual_seed(0)
        model, make_batch = build(base, {"quality": {}}, POST_PROCESSING={"QUALITY_EXPONENTS": exponents, **selection})
        [found], _ = model.eval()(make_batch((300, 1)))
        return found

    plain = detections([0] * 10)
    corrected = detections(exponents.tolist())
    assert len(plain["pred_scores"]) > 5

    exponent = exponents[plain["pred_labels"] - 1]
    expected = plain["pred_scores"] ** (1 - exponent) * plain["pred_qualities"] ** exponent
    torch.testing.assert_close(corrected["pred_scores"].sort().values, expected.sort().values)


@torch.no_grad()
def test_the_corrected_scores_rank_nms_and_reach_the_candidates(build):
    selection = {"SCORE_THRESH": 0, "MAX_OBJ_PER_SAMPLE": 10_000, "NMS_CONFIG": {"NMS_POST_MAXSIZE": 1}}
    model, _ = build(
        CENTERPOINT, {"quality": {"exponents": [1] * 10}}, CLASS_NAMES_EACH_HEAD=None, POST_PROCESSING=selection
    )
    head = model.dense_head.eval()
    predictions = head({"spatial_features_2d": torch.randn(1, head.layout.channels, *head.layout.map_size)})
    qualities = predictions.outputs[0]["quality"].sigmoid()

    [found] = head.decode(predictions)
    torch.testing.assert_close(found["pred_scores"], qualities.max()[None])
    torch.testing.assert_close(found["pred_qualities"], qualities.max()[None])
    torch.testing.assert_close(head.candidates(predictions).logits[0].sigmoid(), qualities.expand(-1, 10))


@torch.no_grad()
def test_flips_mirror_its_output_back(build):
    model, make_batch = build(DOUBLE_FLIP, {"stride": {}}, POST_PROCESSING={"SCORE_THRESH": 0})
    batch = make_batch((300, 1))
    predictions = []
    model.dense_head.register_forward_hook(lambda _, __, output: predictions.append(output))
    model.eval()(batch)
    merged = model.dense_head.merge_mirrored(predictions[0], predictions[1:])

    width, height = model.dense_head.layout.map_size
    by_site = {}
    for (sx, sy), image in zip(((1, 1), *model.dense_head.mirrors), predictions, strict=True):
        for _, x, y in image.sites.tolist():
            site = (0, x if sx > 0 else width - x, y if sy > 0 else height - y)
            by_site.setdefault(site, []).append([3.0 * sx, 4.0 * sy])
    expected = torch.stack([torch.tensor(by_site[tuple(site)]).mean(0) for site in merged.sites.tolist()])
    torch.testing.assert_close(merged.outputs[0]["stride"], expected)


def test_flips_refuse_a_branch_that_does_not_say_how_it_is_mirrored(build):
    with pytest.raises(ConfigError, match=r"(?s)Quality does not say how it is mirrored.*define `unmirror`"):
        build(DOUBLE_FLIP, {"quality": {}})


def test_a_slot_without_an_object_passes_no_gradient(build, monkeypatch):
    def nan_for_padding(self, output, matched):
        return {"root": ((output[..., 0] + matched.boxes[..., 3]) * matched.valid).sqrt()}

    monkeypatch.setattr(Stride, "losses", nan_for_padding)
    model, make_batch = build(CENTERPOINT, {"stride": {}})
    model(make_batch((300, 3), (100, 0)))[0]["loss"].backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


@pytest.mark.parametrize(
    ("method", "mistake", "message"),
    [
        (
            "losses",
            lambda output, _: {"mean": output.mean()},
            r"loss mean of the branch stride must have shape \[1, 2\]",
        ),
        ("losses", lambda output, _: {"loc_loss": output[..., 0]}, "gives loc_loss, which the head has already"),
        ("rescore", lambda output, scores, _: scores[:, None], "scores of the branch stride must have shape"),
        ("fields", lambda output, _: {"pred_scores": output[:, 0]}, "gives pred_scores, which the head has already"),
        ("fields", lambda output, _: {"mean": output.mean()}, "field mean of the branch stride must have shape"),
    ],
)
def test_mistakes_in_a_branch_are_named(build, monkeypatch, method, mistake, message):
    monkeypatch.setattr(Stride, method, staticmethod(mistake))
    model, make_batch = build(CENTERPOINT, {"stride": {}})
    with pytest.raises(ConfigError, match=message):
        model.train(method == "losses")(make_batch((300, 2)))


def test_its_keys_are_checked(build):
    with pytest.raises(ConfigError, match=r"HEAD_DICT\.quality\.weight: input should be a valid number"):
        build(CENTERPOINT, {"quality": {"weight": "heavy"}})
    with pytest.raises(UnknownKeyWarning, match=r"(?s)HEAD_DICT\.quality\.wieght is not a known key.*weight"):
        build(CENTERPOINT, {"quality": {"wieght": 2}})
    with pytest.raises(UnknownKeyWarning, match="QUALITY_EXPONENTS is not a known key"):
        build(CENTERPOINT, {}, POST_PROCESSING={"QUALITY_EXPONENTS": [1]})
    with pytest.raises(ConfigError, match="QUALITY_EXPONENTS and exponents in HEAD_DICT are one setting"):
        build(CENTERPOINT, {"quality": {"exponents": [1]}}, POST_PROCESSING={"QUALITY_EXPONENTS": [1]})
