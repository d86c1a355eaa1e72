"""OpenPCDet's checkpoints and flags."""

import itertools
import json

import numpy as np
import pytest
import torch

from harness.runs import TINY, pcdet, same_tensors, tiny_experiment
from pcdet.config.settings import parse_settings
from pcdet.datasets.loading.frame_dataset import Request
from pcdet.io.checkpoints import read_checkpoint
from pcdet.sparse import SparseConvolution
from pcdet.training.checkpointing.checkpoint_folder import Checkpoint
from pcdet.training.checkpointing.resume import restore
from pcdet.training.optimizers import apply_schedule, build_optimizer
from pcdet.training.settings import OptimizationSettings


def leaf_groups(model):
    """OpenPCDet optimises the parameters of leaf modules: those outside BatchNorm, then those in it."""
    leaves = [module for module in model.modules() if not list(module.children())]
    outside_norms = []
    in_norms = []
    for leaf in leaves:
        if isinstance(leaf, torch.nn.modules.batchnorm._BatchNorm):
            in_norms += leaf.parameters()
        else:
            outside_norms += leaf.parameters()
    return [outside_norms, in_norms]


@pytest.mark.parametrize(("axis", "beside"), [(0, False), (-1, False), (-2, True)])
def test_its_run_resumes_within_an_epoch_in_any_layout(runner, clean_run, scenes, tmp_path, axis, beside):
    with pytest.raises(TypeError):
        runner.train(faults=[{"kind": "bug", "step": 6}])
    ours = runner.checkpoint("latest_model")
    model = tiny_experiment(scenes).build_model()
    sparse = {layer.weight for layer in model.modules() if isinstance(layer, SparseConvolution)}
    names = {parameter: name for name, parameter in model.named_parameters()}
    for number, parameter in enumerate(itertools.chain(*leaf_groups(model))):
        state = ours["optimizer_state"]["state"][number]
        state["step"] = int(state["step"])
        if parameter not in sparse:
            continue
        for owner, key in ((ours["model_state"], names[parameter]), (state, "exp_avg"), (state, "exp_avg_sq")):
            owner[key] = owner[key].movedim(0, axis).contiguous()
    ours["optimizer_state"]["param_groups"][0]["lr"] = np.float64(0.1)
    if beside:
        torch.save({"optimizer_state": ours.pop("optimizer_state")}, tmp_path / "theirs_optim.pth")
    theirs = {key: ours[key] for key in ("epoch", "it", "model_state", "optimizer_state") if key in ours}
    torch.save(theirs, tmp_path / "theirs.pth", _use_new_zipfile_serialization=False)
    runner.output = tmp_path / "resumed"
    assert f"step {ours['it']} of 12" in runner.train("--ckpt", tmp_path / "theirs.pth").output
    assert ours["it"] % 4
    assert same_tensors(runner.weights(), clean_run.weights())


def test_its_real_optimiser_state_fits(shared):
    folder = shared / "reference" / "training"
    experiment = tiny_experiment(shared / "data" / "kitti", folder / "second_mini.yaml")
    model = experiment.build_model()
    saved = read_checkpoint(folder / "checkpoint_epoch_20.pth")
    optimizer = build_optimizer(model, parse_settings(OptimizationSettings, experiment.config["OPTIMIZATION"], ""))
    restore(Checkpoint(folder, saved), model, optimizer)
    assert all(optimizer.state[parameter]["exp_avg"].shape == parameter.shape for parameter in model.parameters())
    assert {int(state["step"]) for state in optimizer.state.values()} == {saved["it"]}


def test_ours_loads_into_its_optimiser(clean_run, scenes):
    model = tiny_experiment(scenes).build_model()
    saved = clean_run.checkpoint()
    optimizer = torch.optim.Adam([{"params": group} for group in leaf_groups(model)])
    optimizer.load_state_dict(saved["optimizer_state"])
    assert all(optimizer.state[parameter]["exp_avg"].shape == parameter.shape for parameter in model.parameters())


def test_attention_projections_train_in_a_group_of_their_own():
    model = torch.nn.Sequential(torch.nn.MultiheadAttention(4, 1), torch.nn.BatchNorm1d(4))
    groups = build_optimizer(model, schedule(OPTIMIZER="adam_onecycle")).param_groups
    assert [len(group["params"]) for group in groups] == [*map(len, leaf_groups(model)), 2]


def schedule(**keys):
    return parse_settings(OptimizationSettings, {"BATCH_SIZE_PER_GPU": 1, "NUM_EPOCHS": 4, "LR": 0.3} | keys, "")


def test_cosine_annealing_warms_up_by_step_and_falls_by_epoch():
    settings = schedule(OPTIMIZER="adam_cosineanneal", WARMUP_ITER=4)
    optimizer = build_optimizer(torch.nn.Linear(1, 1), settings)
    rates = [apply_schedule(optimizer, settings, step, 10) for step in (0, 2, 4, 9, 20, 29)]
    assert rates == pytest.approx([0.1, 0.2, 0.3, 0.3, 0.15015, 0.15015])


def test_the_hook_ends_gt_sampling_for_the_last_epochs(scenes):
    hook = "{DisableAugmentationHook: {DISABLE_AUG_LIST: [gt_sampling], NUM_LAST_EPOCHS: 1}}"
    samples = tiny_experiment(scenes, HOOK=hook).samples(True)
    counts = [int((samples.load(Request(epoch, range(8))).batch["gt_boxes"][..., 7] > 0).sum()) for epoch in range(3)]
    assert counts[2] <= sum(len(samples.source.labels(index)[0]) for index in range(8)) < min(counts[:2])


def test_eval_all_takes_each_checkpoint_once_and_stops_at_the_last(runner, clean_run, monkeypatch):
    monkeypatch.setattr("pcdet.evaluation.evaluator.Evaluator.draw", lambda *_: None)
    flags = "--eval_all", "--ckpt_dir", clean_run.output / "ckpt", "--infer_time", *runner.arguments()
    first = pcdet("test", "--start_epoch", 2, *flags)
    second = pcdet("test", *flags)
    assert [result.output.count("Checkpoint: ") for result in (first, second)] == [2, 1]
    folder = runner.output / "eval" / "eval_all_default" / "default"
    assert (folder / "eval_list_val.txt").read_text().split() == ["1", "2", "3"]
    assert json.loads((folder / "epoch_3" / "val" / "metrics.json").read_text())["infer_time_ms"] > 0
    assert (any(folder.glob("log_eval_*.txt")), any(folder.glob("tensorboard_val/events*"))) == (True, True)


def test_eval_all_gives_up_when_nothing_comes(runner):
    result = pcdet("test", "--eval_all", "--max_waiting_mins", 0.001, *runner.arguments())
    assert (result.status, "there is no checkpoint_epoch_<N>.pth here" in result.output) == (1, True)


def test_an_overlay_supplies_what_a_checkpoint_lacks(runner, clean_run, tmp_path):
    weights = clean_run.weights()
    torch.save(
        {"model_state": {"dense_head.conv_cls.bias": weights.pop("dense_head.conv_cls.bias")}}, tmp_path / "b.pth"
    )
    torch.save({"model_state": weights}, tmp_path / "a.pth")
    assert pcdet("test", "--ckpt", tmp_path / "a.pth", *runner.arguments()).status == 1
    result = pcdet("test", "--ckpt", tmp_path / "a.pth", "--pretrained_model", tmp_path / "b.pth", *runner.arguments())
    assert (result.status, "Loaded 1 of" in result.output) == (0, True)


def test_every_flag_of_its_trainer_is_taken(runner, monkeypatch):
    monkeypatch.setattr("pcdet.evaluation.evaluator.Evaluator.draw", lambda *_: None)
    inert = "--fix_random_seed --merge_all_iters_to_one_epoch --use_tqdm_to_record --wo_gpu_stat --save_to_file"
    flags = f"{inert} --start_epoch 0 --max_waiting_mins 0 --epoch 3 --num_epochs_to_eval 1 --val_interval 0"
    assert runner.train(*flags.split(), validate=True).status == 0
    assert (runner.output / "eval" / "eval_with_train" / "eval_list_val.txt").read_text().split() == ["2", "3"]


def test_its_demo_draws_each_scan(clean_run, scenes, tmp_path):
    np.save(
        tmp_path / "scan.npy", np.fromfile(scenes / "training" / "velodyne" / "000009.bin", np.float32).reshape(-1, 4)
    )
    flags = (
        "--data_path",
        tmp_path,
        "--ext",
        ".npy",
        "--ckpt",
        clean_run.output / "ckpt" / "best.pth",
        "--out",
        tmp_path,
    )
    result = pcdet("demo", "--cfg_file", TINY, *flags)
    assert (result.status, "10 detections" in result.output, (tmp_path / "scan.png").exists()) == (0, True, True)
