"""A plugin with the models of the crashes that pcdet is tested against."""

from pathlib import Path

import torch
from torch import nn

import pcdet.sparse as spconv
from pcdet import config
from pcdet.datasets import Step, register_augmentation
from pcdet.models import Component, register


@register("BACKBONE_3D")
class FiveStages(Component):
    """Submanifold stages with one key each and a stride-2 layer between. Four of them are read as dense volumes."""

    class Settings(config.Settings):
        lose_a_row: bool = False

    def __init__(self, settings, layout):
        widths = 16, 32, 64, 128, 128
        super().__init__(layout.replace(channels=sum(widths[1:]), stride=16, multiple=16))
        self.settings, self.stages = settings, nn.ModuleList()
        for level, (c_in, c_out) in enumerate(zip((layout.channels, *widths), widths, strict=False)):
            key = f"subm{level}"
            entry = (
                spconv.SparseConv3d(c_in, c_out, 3, 2, 1)
                if level
                else spconv.SubMConv3d(c_in, c_out, 3, indice_key=key)
            )
            inner = spconv.SubMConv3d(c_out, c_out, 3, indice_key=key)
            layers = [layer for conv in (entry, inner) for layer in (conv, nn.BatchNorm1d(c_out), nn.ReLU())]
            self.stages.append(spconv.SparseSequential(*layers))

    def forward(self, batch):
        features, shape, maps = batch["voxel_features"], self.layout.grid.cells[::-1], []
        x = spconv.SparseConvTensor(
            features[int(self.settings.lose_a_row) :], batch["voxel_coords"], shape, batch["batch_size"]
        )
        for level, stage in enumerate(self.stages):
            x = stage(x)
            maps += [nn.functional.avg_pool2d(x.dense().sum(2), 16 >> level)] if level else []
        return batch | {"spatial_features": torch.cat(maps, 1)}


@register("VFE")
class Hungry(Component):
    """Needs about 130 kB for each voxel. After one step, it lets the process grow by only 400 MB."""

    def __init__(self, settings, layout):
        super().__init__(layout)
        self.calls = 0
        self.wide = spconv.SparseSequential(
            spconv.SubMConv3d(4, 8192, (1, 1, 3)), nn.Tanh(), spconv.SubMConv3d(8192, 4, (1, 1, 3))
        )

    def forward(self, batch):
        self.calls += 1
        if self.calls == 2 and batch["voxels"].is_cuda:
            torch.cuda.empty_cache()
            allowed = torch.cuda.memory_reserved() + (400 << 20)
            torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
        elif self.calls == 2:
            import resource  # not on Windows

            in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_AS, (in_use + (400 << 20), resource.RLIM_INFINITY))
        x = spconv.SparseConvTensor(
            batch["voxels"][:, 0], batch["voxel_coords"], self.layout.grid.cells[::-1], batch["batch_size"]
        )
        return batch | {"voxel_features": self.wide(x).features}


@register("PFE")
class Huge(Component):
    """Adds a layer whose output, 7,135,456 x 192 in half precision, takes 2.74 GB. It checks its own last rows."""

    class Settings(config.Settings):
        rows: int = 7_135_456

    def __init__(self, settings, layout):
        super().__init__(layout)
        self.layer, self.rows = spconv.SparseConv3d(64, 192, (1, 1, 2), bias=False), settings.rows

    def forward(self, batch):
        rows, device = self.rows // 2, batch["voxels"].device  # each stands alone, and reaches two outputs
        indices = nn.functional.pad(torch.arange(rows, device=device)[:, None] * 3 + 1, (3, 0))
        features = torch.randn(rows, 64, dtype=torch.float16, device=device, requires_grad=True)
        with torch.autocast(device.type, torch.float16):
            y = self.layer(spconv.SparseConvTensor(features, indices, [1, 1, 3 * rows], 1)).features
        print(f"the output has {y.nbytes:,} bytes")
        last, weight, arriving = features[-1].detach().float(), self.layer.weight.detach()[:, 0, 0].clone(), []
        self.check(y[-1], weight[:, 0] @ last)
        y.register_hook(lambda gradient: arriving.append(gradient[-1].float().clone()))
        features.register_hook(lambda gradient: self.check(gradient[-1], arriving[0] @ weight[:, 0]))
        self.layer.weight.register_hook(lambda gradient: self.check(gradient[:, 0, 0, 0], arriving[0].outer(last)))
        return batch | {"spatial_features": batch["spatial_features"] + y[-1].float().sum()}

    def check(self, got, expected):
        if not (got.float() - expected).norm() < 2e-3 * expected.norm():
            raise TypeError("the last row is wrong")  # a kind of error that stops the run
        print("checked the last row")


@register_augmentation("halve_intensity")
class HalveIntensity(Step):
    def __call__(self, scene, rng):
        return scene.replace(points=scene.points * torch.tensor([1, 1, 1, 0.5]).numpy())
