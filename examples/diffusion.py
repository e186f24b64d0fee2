"""Trains a small diffusion transformer in bf16, on the latents of a frozen autoencoder that stays in fp32.

python examples/diffusion.py
python examples/diffusion.py parallel.pipeline=3 train.steps=400
"""

import sys
from collections import OrderedDict

import torch
from torch import nn

from stageloom.trainer import Objective, Trainer, load_config

WIDTH, LATENT, PATCHES = 64, 8, 16


class Images:
    """Patches of flat colour. The noise and its level come with the example, so that `check` can repeat them."""

    def __len__(self):
        return 2048

    def __getitem__(self, index):
        colours = torch.randn(3, 2, 2, generator=torch.Generator().manual_seed(index))
        image = colours.repeat_interleave(8, 1).repeat_interleave(8, 2)
        return {"image": image, "noise": torch.randn(PATCHES, LATENT), "time": torch.rand(1, 1)}


class Noising(nn.Module):
    """The encoder stands for a pretrained one. As in those, its activations are large until a norm ends it."""

    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Conv2d(3, LATENT, 4, stride=4), nn.GroupNorm(1, LATENT)).requires_grad_(False)
        self.encoder[0].weight.mul_(1e5)

    def forward(self, microbatch):
        latents, angle = self.encoder(microbatch["image"]).flatten(2).mT, microbatch["time"] * torch.pi / 2
        return angle.cos() * latents + angle.sin() * microbatch["noise"]


class Layer(nn.Module):
    """A transformer layer whose input the noise's level shifts and scales."""

    def __init__(self):
        super().__init__()
        self.condition = nn.Sequential(nn.Linear(1, WIDTH), nn.SiLU(), nn.Linear(WIDTH, 2 * WIDTH))
        self.positions = nn.Parameter(0.02 * torch.randn(PATCHES, WIDTH))
        self.layer = nn.TransformerEncoderLayer(WIDTH, 4, 2 * WIDTH, 0, batch_first=True, norm_first=True)

    def forward(self, hidden, batch):
        shift, scale = self.condition(batch["time"]).chunk(2, -1)
        return self.layer((hidden + self.positions) * (1 + scale) + shift)


class Denoising(Objective):
    def loss(self, predicted, microbatch):
        return (predicted - microbatch["noise"]).square().sum(), self.count(microbatch)

    def count(self, microbatch):
        return microbatch["noise"].numel()


def dit():
    layers = {f"layer{index}": Layer() for index in range(3)}
    embed, head = nn.Linear(LATENT, WIDTH), nn.Linear(WIDTH, LATENT)
    return nn.Sequential(OrderedDict(autoencoder=Noising(), embed=embed, **layers, head=head))


usual = ["run.dir=runs/diffusion", "precision.dtype=bf16", "precision.keep_fp32=autoencoder", "train.steps=100"]
config = load_config(None, [*usual, "parallel.cpu_pipeline=2", *sys.argv[1:]])
Trainer(config, model=dit, data=Images(), objective=Denoising()).fit()
