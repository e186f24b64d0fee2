"""A small language model that can be split every way, and the comparison with it unsplit."""

import copy
from functools import cache

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, distribute_tensor

from packages.schedules.tests.runtime.reference import SEED, unsplit
from stageloom.core import add_loss, add_metric
from stageloom.schedules import Pipeline, TensorSplit, split_cross_entropy

# An odd vocabulary and width, so that no share is even.
VOCABULARY, WIDTH, HEADS = 11, 5, 4
PLAN = {
    "*.table": "vocabulary",
    "*.logits": "column",
    "*.attention.heads": "divide",
    "*.fused": TensorSplit(dims={"weight": (0, 3), "bias": (0, 3)}, input="whole"),
    "*.head_norm": "between",
    "*.out": "row",
    "*.gate": "column",
    "*.up": "column",
    "*.down": "row",
}


class Embed(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(VOCABULARY, WIDTH, padding_idx=8)

    def forward(self, microbatch):
        return self.table(microbatch["ids"])


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = HEADS
        self.fused, self.head_norm, self.out = nn.Linear(WIDTH, 6 * HEADS), nn.RMSNorm(2), nn.Linear(2 * HEADS, WIDTH)

    def forward(self, hidden):
        query, key, value = self.fused(hidden).view(len(hidden), 3, self.heads, 2).permute(1, 2, 0, 3)
        mixed = nn.functional.scaled_dot_product_attention(self.head_norm(query), key, value, is_causal=True)
        return self.out(mixed.transpose(0, 1).flatten(1))


class Layer(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.norm, self.attention, self.drop = nn.LayerNorm(WIDTH), Attention(), nn.Dropout(dropout)
        self.gate, self.up, self.down = nn.Linear(WIDTH, 7), nn.Linear(WIDTH, 7, bias=False), nn.Linear(7, WIDTH)
        self.gain = nn.Parameter(torch.tensor(0.5))
        self.sometimes, self.never = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, hidden, batch):
        hidden = hidden + self.drop(self.attention(self.norm(hidden)))
        hidden = hidden + self.gain * self.down(self.gate(hidden).tanh() * self.up(hidden))
        add_loss("size", hidden.square().sum(), weight=0.01)
        add_metric("length", len(hidden))
        return self.sometimes(hidden) if batch["rare"] else hidden


class Head(nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.logits = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.logits.weight = weight

    def forward(self, hidden):
        return self.logits(hidden)


def language_model(dropout=0.0, frozen=(), seed=0, layers=2):
    torch.manual_seed(seed)
    embed = Embed()
    blocks = nn.ModuleList([embed, *(Layer(dropout) for _ in range(layers)), Head(embed.table.weight)]).double()
    for name, parameter in blocks.named_parameters():
        parameter.requires_grad_(not name.startswith(frozen))
    return blocks


def text(lengths, seed=0):
    """Only the first microbatch is rare. The second has no label."""
    generator = torch.Generator().manual_seed(seed)
    microbatches = []
    for at, length in enumerate(lengths):
        ids, labels = torch.randint(0, VOCABULARY, (2, length), generator=generator)
        labels[: length if at == 1 else at % 2] = -100
        microbatches.append({"ids": ids, "labels": labels, "rare": at == 0})
    return microbatches


def labelled(microbatch):
    return int((microbatch["labels"] != -100).sum())


def loss(logits, microbatch):
    return split_cross_entropy(logits, microbatch["labels"], VOCABULARY).sum(), labelled(microbatch)


def torch_loss(logits, microbatch):
    return nn.functional.cross_entropy(logits, microbatch["labels"], reduction="sum"), labelled(microbatch)


@cache
def mesh_of(**sizes):
    return init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def replica(mesh):
    return mesh.get_local_rank("data") if "data" in mesh.mesh_dim_names else 0


def own(mesh, microbatches, shares):
    start = sum(shares[: replica(mesh)])
    return copy.deepcopy(microbatches[start : start + shares[replica(mesh)]])


@torch.no_grad()
def local(tensor):
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


def whole(tensor):
    return tensor.detach().full_tensor() if isinstance(tensor, DTensor) else tensor.detach()


def assert_is_share(found, unsplit, tolerance, name):
    """DTensor itself says which share its placements stand for."""
    if isinstance(found, DTensor):
        unsplit = distribute_tensor(unsplit, found.device_mesh, found.placements, src_data_rank=None).to_local()
        found = local(found)
    assert found.shape == unsplit.shape, name
    assert torch.allclose(found, unsplit, rtol=0, atol=tolerance), name


def held(parameter):
    """Which share this rank has, and its values."""
    if not isinstance(parameter, DTensor):
        return (), parameter.tolist()
    place = zip(parameter.device_mesh.get_coordinate(), parameter.placements, strict=True)
    return tuple(at for at, placement in place if not placement.is_replicate()), local(parameter).tolist()


def build(mesh, blocks, schedule="zb-h1", **options):
    plan = PLAN if "tensor" in mesh.mesh_dim_names else None
    return Pipeline(blocks, schedule, **{"mesh": mesh, "tensor_plan": plan, "seed": SEED, "kernels": {}, **options})


def assert_trains_alike(mesh, steps, *, counted=True, model=None, **options):
    """`steps` has each replica's number of microbatches. Two steps accumulate before each clipped update."""
    model = model or {}
    blocks = language_model(**model)
    # The first rank's weights have to reach the others.
    first = all(mesh.get_local_rank(name) == 0 for name in mesh.mesh_dim_names if name != "pipeline")
    pipe = build(mesh, language_model(**model, seed=0 if first else 1), **options)
    expected = dict(blocks.named_parameters())
    for step, shares in enumerate(steps):
        microbatches = text([3 + (5 * at + step) % 4 for at in range(sum(shares))], step)
        wanted = unsplit(blocks, microbatches, torch_loss, step)
        result = pipe.step(own(mesh, microbatches, shares), loss, labelled if counted else None)
        assert abs(result.loss - wanted) < 1e-11
        assert result.count == sum(map(labelled, microbatches))
        assert abs(result.metrics["length"] - sum(len(each["ids"]) for each in microbatches) / sum(shares)) < 1e-12
        for name, parameter in pipe.named_parameters():
            assert (parameter.grad is None) == (expected[name].grad is None), name
            if parameter.grad is not None:
                assert_is_share(parameter.grad, expected[name].grad, 1e-11, name)
        if step % 2:
            assert abs(pipe.clip_grad_norm_(0.1) - float(nn.utils.clip_grad_norm_(blocks.parameters(), 0.1))) < 1e-10
            for parameter in (*blocks.parameters(), *pipe.parameters()):
                if parameter.grad is not None:
                    local(parameter).sub_(local(parameter.grad))
            blocks.zero_grad()
            pipe.zero_grad()
    shares = (*steps[0][1:], 0) if len(steps[0]) > 1 else steps[0]
    microbatches = text([4] * sum(shares))
    wanted = unsplit(blocks.eval(), microbatches, torch_loss)
    assert abs(pipe.eval().evaluate(own(mesh, microbatches, shares), loss).loss - wanted) < 1e-10
    copies = {}
    for rank in pipe.gather({name: held(parameter) for name, parameter in pipe.named_parameters()}):
        for name, (share, values) in rank.items():
            assert copies.setdefault((name, share), values) == values, name
    for name, parameter in pipe.named_parameters():
        assert_is_share(parameter, expected[name].detach(), 1e-9, name)
    saved = pipe.full_state_dict()
    torch.testing.assert_close(
        saved, {} if torch.distributed.get_rank() else dict(blocks.state_dict()), rtol=0, atol=1e-9
    )
    other = language_model(**model, seed=2).state_dict()
    pipe.load_state_dict(other)
    for name, parameter in pipe.named_parameters():
        assert_is_share(parameter, other[name], 0, name)
    pipe.close()
