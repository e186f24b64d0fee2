"""Trains a vision transformer on a torch Dataset, to tell which way stripes run. Nothing is downloaded.

python examples/vit.py
python examples/vit.py parallel.pipeline=2 parallel.data=2 train.steps=200
"""

import sys

import torch
from torch import nn
from torch.utils.data import Dataset

from stageloom.core import add_metric
from stageloom.trainer import Objective, Trainer, load_config

WIDTH, CLASSES = 48, 4


class Stripes(Dataset):
    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        """The trainer seeds each call, so a random augmentation is the same on every rank and after a restart."""
        label, (y, x) = index % CLASSES, torch.meshgrid(torch.arange(16.0), torch.arange(16.0), indexing="ij")
        image = (1.2 * (x, y, x + y, x - y)[label] + 6.28 * torch.rand(())).sin()
        return (image + 0.5 * torch.randn(16, 16))[None], label


class Patches(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Conv2d(1, WIDTH, 4, stride=4)
        self.positions = nn.Parameter(0.02 * torch.randn(16, WIDTH))

    def forward(self, microbatch):
        images, _ = microbatch
        return self.project(images).flatten(2).mT + self.positions


class Pool(nn.LayerNorm):
    def forward(self, patches):
        return super().forward(patches).mean(1)


class Classification(Objective):
    def loss(self, logits, microbatch):
        _, labels = microbatch
        add_metric("accuracy", (logits.argmax(-1) == labels).sum(), len(labels))
        return nn.functional.cross_entropy(logits, labels, reduction="sum"), len(labels)


def vit(num_hidden_layers):
    options = {"dropout": 0.1, "batch_first": True, "norm_first": True}
    layers = (nn.TransformerEncoderLayer(WIDTH, 4, 2 * WIDTH, **options) for _ in range(num_hidden_layers))
    return [Patches(), *layers, Pool(WIDTH), nn.Linear(WIDTH, CLASSES)]


usual = ["run.dir=runs/vit", "model.num_hidden_layers=4", "train.steps=60", "parallel.cpu_pipeline=2"]
config = load_config(None, [*usual, "train.global_batch=32", "train.micro_batch=8", *sys.argv[1:]])
Trainer(config, model=vit, data=Stripes(4096), held_out=Stripes(128), objective=Classification()).fit()
