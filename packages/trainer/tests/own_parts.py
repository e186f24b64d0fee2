"""A user's own parts, for the tests of the Trainer."""

import os
import signal
from pathlib import Path

import torch
from torch import nn

from stageloom.core import add_loss, add_metric
from stageloom.trainer import Callback, Objective


class Points:
    def __init__(self, size=23):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        x = torch.randn(6, generator=torch.Generator().manual_seed(index))
        return {"x": x + 0.1 * torch.randn(6), "y": x[:3].sin(), "counts": index % 3}


def few_points():
    return Points(5)


class Entry(nn.Linear):
    def forward(self, microbatch):
        return super().forward(microbatch["x"])


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 12), nn.Linear(12, 8)

    def forward(self, hidden):
        add_loss("size", hidden.square().sum(), len(hidden), weight=0.1)
        return hidden + self.down(self.up(hidden).tanh())


def network():
    return [Entry(6, 8).requires_grad_(False), Mlp(), Mlp(), nn.Linear(8, 3)]


class Regression(Objective):
    """Its examples count unevenly."""

    extra_blocks = 1

    def add_blocks(self, model):
        return [nn.LayerNorm(8)]

    def loss(self, output, microbatch):
        errors = (output - microbatch["y"]).square().sum(1)
        add_metric("error", errors.detach().sum(), len(errors))
        return (errors * microbatch["counts"]).sum(), microbatch["counts"].sum()

    def count(self, microbatch):
        return {"loss": microbatch["counts"].sum(), "size": len(microbatch["y"]), "error": len(microbatch["y"])}


class Annealed(Regression):
    """Its loss depends on how often it has been called in training."""

    calls = 0

    def loss(self, output, microbatch):
        self.calls += torch.is_grad_enabled()
        total, count = super().loss(output, microbatch)
        return total * (1 + self.calls / 10), count

    def state_dict(self):
        return self.calls

    def load_state_dict(self, state):
        self.calls = state


class Entropy(Objective):
    """On all of a language model's logits."""

    def loss(self, logits, microbatch):
        labels = microbatch["labels"].flatten()
        return nn.functional.cross_entropy(logits.flatten(0, 1), labels, reduction="sum"), microbatch["tokens"]


class Deeper(Entropy):
    extra_blocks = 1

    def add_blocks(self, model):
        return [nn.Linear(16, 16)]


class Learning(Entropy):
    def __init__(self):
        self.temperature = nn.Parameter(torch.ones(()))

    def loss(self, logits, microbatch):
        return super().loss(logits / self.temperature.to(logits.device), microbatch)


class Odd(torch.optim.Optimizer):
    """No `step`, a dot in a key, a tensor of another shape, a list, and a count in its group."""

    def __init__(self, parameters, lr, rows=False):
        super().__init__(parameters, {"lr": lr, "updates": 0})
        self.rows = rows

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["updates"] += 1
            for weight in group["params"]:
                state = self.state[weight]
                state["mean.grad"] = 0.9 * state.get("mean.grad", 0) + weight.grad
                state["history"] = [*state.get("history", []), 1]
                scale = len(state["history"]) / (1 + group["updates"]) ** 2
                if self.rows:
                    state["rows"] = state.get("rows", 1) + weight.grad.square().sum(-1, keepdim=True)
                    scale = scale / state["rows"]
                weight -= group["lr"] * scale * state["mean.grad"]


class Stop(Callback):
    """Only the last rank asks. It sums the losses, and logs the sum."""

    def __init__(self, at=0):
        self.at, self.total = at, 0.0

    def on_step_end(self, state):
        self.total += state.metrics["loss"]
        state.metrics["total"] = torch.tensor(self.total, dtype=torch.float64)
        if state.step == self.at and state.rank == int(os.environ["WORLD_SIZE"]) - 1:
            state.stop()

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


class KillOnce(Callback):
    def __init__(self, at):
        self.at = at

    def on_before_update(self, state):
        if state.step == self.at and state.rank == 1 and not (mark := Path(state.folder, "killed")).exists():
            mark.touch()
            os.kill(os.getpid(), signal.SIGKILL)


class Positives(nn.Module):
    def forward(self, hidden, batch):
        found = batch["y"][:, 0] > 0
        add_metric("positive", batch["y"][found, 1].sum(), found.sum())
        return hidden


class Recall(Regression):
    """A metric whose count is not the loss's, and which `count` does not give."""

    def add_blocks(self, model):
        return [Positives()]


class Meddle(Callback):
    def __init__(self, how):
        self.how = how

    def on_before_update(self, state):
        for group in state.optimizer.param_groups:
            group["lr"] *= 0.5 if self.how == "halve" else 1

    def on_step_end(self, state):
        if self.how == "rate":
            state.optimizer.param_groups[0]["lr"] = 0
        if self.how == "unfreeze":
            state.pipeline.block(0).requires_grad_()

    def on_log(self, state):
        state.metrics["late"] = torch.ones(())


class Counting(nn.Identity):
    calls = 0

    def forward(self, hidden):
        self.calls += self.training
        return hidden

    def get_extra_state(self):
        return self.calls

    def set_extra_state(self, state):
        self.calls = state


def points_by_rank():
    return Points(20 + int(os.environ["RANK"]))
