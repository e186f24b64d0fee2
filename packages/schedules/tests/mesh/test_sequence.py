"""Sequence parallelism against the unsplit model, and the plans and models that it must refuse."""

import copy
import re

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.utils.checkpoint import checkpoint

from stageloom.core import UsageError, add_loss, collect_auxiliary
from stageloom.core.testing import run_ranks
from stageloom.schedules import Pipeline

WIDTH = 6
SPLITS = {"*.up": "column", "*.down": "row", "*.qkv": "column", "*.out": "row"}
PLAN = SPLITS | {"*.norm": "sequence", "*.attention": "gather_reduce", "*.mixer": "gather"}


class Attention(nn.Module):
    """Six heads of two features. It reads its input's shape, as transformers' do."""

    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 36), nn.Linear(12, WIDTH)

    def forward(self, hidden):
        rows, tokens, _ = hidden.shape
        heads = self.qkv(hidden.view(rows * tokens, -1)).view(rows, tokens, -1, 3, 2).permute(3, 0, 2, 1, 4)
        mixed = nn.functional.scaled_dot_product_attention(*heads, is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2)), None


class Mixer(nn.Module):
    """Whole on every rank, with a loss of its own. It writes to its input."""

    def __init__(self):
        super().__init__()
        self.router = nn.Linear(WIDTH, WIDTH)

    def forward(self, hidden):
        scores = self.router(hidden.mul_(0.5)).softmax(-1)
        add_loss("balance", scores.mean(1).square().sum(), len(hidden), weight=0.1)
        return scores.cumsum(1) / scores.shape[1]


class Layer(nn.Module):
    def __init__(self, extra=None):
        super().__init__()
        self.norm, self.attention, self.mixer, self.extra = nn.LayerNorm(WIDTH), Attention(), Mixer(), extra
        self.up, self.down, self.scale = nn.Linear(WIDTH, 9), nn.Linear(9, WIDTH), nn.Parameter(torch.tensor(0.7))

    def forward(self, hidden):
        hidden = hidden + self.attention(hidden=self.norm(hidden))[0]
        hidden = hidden + self.mixer(self.norm(hidden))
        update = self.down(self.up(hidden).tanh())
        hidden = hidden + self.scale * update / update.norm(dim=-1, keepdim=True)  # Padding of zeros would give NaN.
        return self.extra(self, hidden) if self.extra else hidden


def build(extra=None):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, WIDTH), Layer(), Layer(extra), nn.Linear(WIDTH, 2)).double()


def loss_fn(output, microbatch):
    return output.square().sum(), len(microbatch)


def batches(*lengths):
    return [
        torch.randn(2, each, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(1)) for each in lengths
    ]


def pipeline(model, schedule="1f1b", plan=PLAN, stages=1, **options):
    mesh = init_device_mesh("cpu", (stages, dist.get_world_size() // stages), mesh_dim_names=("pipeline", "tensor"))
    if stages == 1:  # A refusal closes the group.
        mesh = DeviceMesh.from_group(dist.new_group(), "cpu", mesh_dim_names=("tensor",))
    return Pipeline(model, schedule, mesh=mesh, tensor_plan=plan, kernels={}, **options)


def compare(stages, cases):
    whole, microbatches = build(), batches(7, 1, 2, 6)
    for each in microbatches:
        with collect_auxiliary() as terms:
            total = loss_fn(whole(each), each)[0]
        ((total + 0.1 * sum(term.total for term in terms)) / 8).backward()
    for schedule, recompute in cases:
        with pipeline(build(), schedule, stages=stages, recompute=recompute) as pipe:
            pipe.step(microbatches, loss_fn, lambda each: {"loss": len(each), "balance": len(each)})
            for name, parameter in pipe.named_parameters():
                expected = whole.get_parameter(name).grad
                torch.testing.assert_close(parameter.grad.full_tensor(), expected, rtol=1e-10, atol=1e-12)


def test_three_ranks_have_the_unsplit_gradients_on_rows_that_they_do_not_divide():
    run_ranks(compare, 3, 1, [("1f1b", "none"), ("zb-h1", "full")])


def test_shares_pass_between_stages():
    run_ranks(compare, 4, 2, [("zb-v", "none")])


def shifted(_, hidden):
    """If a rank had a run of the tokens, this would be wrong at only one."""
    return hidden + 0.03 * nn.functional.pad(hidden, (0, 0, 1, 0))[:, :-1]


def reporting(_, hidden):
    add_loss("size", hidden.tanh().square().mean() + 1, 1, weight=1e-4)
    return hidden


def decaying(layer, hidden):
    add_loss("decay", 1e-6 * layer.norm.weight.square().sum(), 1)
    return hidden


def counting(_, hidden):
    add_loss("positive", (hidden > 0).sum(), 1, weight=0)
    return hidden


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("positive", torch.tensor(10**6))

    def forward(self, _, hidden):
        self.positive += (hidden > 0).sum()
        return hidden


class Finishing(Counting):
    def finish_step(self, step):
        pass


def checkpointing(layer, hidden):
    return checkpoint(lambda x: layer.down(layer.up(x)), hidden, use_reentrant=False)


def refusals():
    cases = [
        (None, PLAN | {"*.mixer": "sequence"}, [8], "block 1 .* makes the auxiliary loss 'balance' from a share"),
        (None, PLAN | {"*.attention": "sequence"}, [8], r"the input of 1.attention.qkv must be \[rows, tokens"),
        (None, PLAN | {"*.mixer": "gather_reduce"}, [8], "1.mixer has no 'row'"),
        (None, SPLITS | {"0": "sequence"}, [8], "the first and the last block"),
        (shifted, PLAN, [1024], "changes what block 2 .* whatever mixes them"),
        (lambda _, hidden: hidden.cumsum(1), PLAN, [1, 8], "block 2 .* reads the positions"),
        (lambda _, hidden: hidden[:, :1], PLAN, [8], r"the output of 2 must be \[rows, tokens"),
        (reporting, PLAN, [1024], "block 2 .* makes the auxiliary loss 'size'"),
        (decaying, PLAN, [8], "block 2 .* makes the auxiliary loss 'decay'"),
        (counting, PLAN, [8], "changes what block 2 .* the auxiliary loss 'positive'"),
        (Counting(), PLAN, [8], "changes what block 2 .* the change of 2.extra.positive"),
        (Finishing(), PLAN, [8], "2.extra has a finish_step"),
        (checkpointing, PLAN, [8], "2.up has sequence parallelism, and is called outside"),
    ]
    for extra, plan, lengths, says in cases:
        with pytest.raises(UsageError, match=re.compile(says, re.DOTALL)), pipeline(build(extra), plan=plan) as pipe:
            pipe.step(batches(*lengths), loss_fn)
            pytest.fail(f"not refused: {says}")


class Keeping(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 2), nn.Linear(2, WIDTH)
        self.seen = []

    def forward(self, hidden):
        dropped = nn.functional.dropout(torch.ones_like(hidden))
        self.seen.append(dropped)
        return hidden + self.down(self.up(self.norm(hidden))) * dropped


def kept_and_dropped():
    """Whether the gathered input outlives the forward, and this rank's dropout mask."""
    from torch.multiprocessing.reductions import StorageWeakRef

    model, storages, alive = nn.Sequential(nn.Linear(3, WIDTH), Keeping(), nn.Linear(WIDTH, 2)).double(), [], []
    plan = {"*.up": "column", "*.down": "row", "1": "sequence"}
    with pipeline(model, plan=plan, check_tensor_plan=False) as pipe:
        model[1].up.register_forward_hook(
            lambda _, args, __: storages.append(StorageWeakRef(args[0].untyped_storage()))
        )
        model[2].register_forward_hook(lambda *_: alive.append(not storages[0].expired()))
        pipe.step(batches(15), loss_fn)
    return alive, model[1].seen[0].tolist()


def on_two_ranks():
    refusals()
    return kept_and_dropped()


def test_wrong_plans_are_refused_and_a_right_one_keeps_and_drops_by_share():
    (alive, mask), (_, other) = run_ranks(on_two_ranks, 2)
    assert alive == [False]
    assert torch.tensor(mask).shape == (2, 8, WIDTH)
    assert mask != other


class Routed(nn.Module):
    """Treats each token alone, and yet the ranks' graphs differ: one may have no token for the expert."""

    def __init__(self):
        super().__init__()
        self.expert, self.up, self.down = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 4), nn.Linear(4, WIDTH)

    def forward(self, hidden):
        if (chosen := hidden[..., :1] > 0).any():
            hidden = hidden + chosen * self.expert(hidden)
        return hidden + self.down(self.up(hidden).tanh())


class Narrow(nn.Linear):
    """In fp32, where a token's rounding depends on its place."""

    def __init__(self):
        super().__init__(WIDTH, WIDTH)

    def forward(self, hidden):
        return hidden + (hidden.float() @ self.weight.float() + self.bias.float()).sigmoid()


class Crossing(nn.Module):
    """Reads a memory, which at times has the shape of a share, and learned queries."""

    def __init__(self):
        super().__init__()
        self.up, self.down, self.queries = nn.Linear(WIDTH, 4), nn.Linear(4, WIDTH), nn.Parameter(torch.randn(WIDTH))

    def forward(self, hidden, memory):
        return self.down((self.up(hidden) + self.up(self.queries) + self.up(memory).sum(1, keepdim=True)).tanh())


class Reading(nn.Module):
    def __init__(self, scale=None):
        super().__init__()
        self.mixer, self.scale = Crossing(), scale

    def forward(self, hidden, batch):
        return hidden + self.mixer(hidden, batch[:, :2] * self.scale if self.scale else batch[:, :2])


def signed(*signs):
    rows = torch.rand(1, len(signs), WIDTH, dtype=torch.float64, generator=torch.Generator().manual_seed(1))
    return rows * torch.tensor(signs)[:, None]


def around(*middle):
    """Nothing before them wants a gradient."""
    return nn.Sequential(nn.Identity(), *middle, nn.Linear(WIDTH, 2)).double()


ROUTED = {"*.up": "column", "*.down": "row", "*.expert": "sequence"}
READING = {"*.up": "column", "*.down": "row", "*.mixer": "gather_reduce"}
UNUSUAL = {
    "graphs that differ": (lambda: around(Routed()), ROUTED, [(1, 1, 1), (1, -1, 1), (-1, 1, -1), (-1, -1, -1)]),
    "graphs that differ at first": (lambda: around(Routed()), ROUTED, [(-1, 1, -1)]),
    "one layer twice": (lambda: around(*[Routed()] * 2), ROUTED, [(1, 1, 1)]),
    "narrower inside": (lambda: around(Routed(), Narrow()), ROUTED | {"2": "sequence"}, [(1, -1, 1, 1, -1)]),
    "a memory": (lambda: around(Reading()), READING, [(1,) * 7, (1,) * 4, (1,) * 3]),
}


def unusual(names):
    for name in names:
        make, plan, signs = UNUSUAL[name]
        torch.manual_seed(0)
        whole, microbatches = make(), [signed(*each) for each in signs]
        model = copy.deepcopy(whole)
        for each in microbatches:
            value = each
            for block in whole:
                value = block(value, each) if isinstance(block, Reading) else block(value)
            (loss_fn(value, each)[0] / len(signs)).backward()
        with pipeline(model, "zb-h1", plan, timeout=30) as pipe:
            pipe.step(microbatches, loss_fn)
            for key, each in pipe.named_parameters():
                torch.testing.assert_close(each.grad.full_tensor(), whole.get_parameter(key).grad, msg=f"{name}: {key}")


def faint(_, hidden):
    return hidden + 1e-6 * hidden.roll(1, 1)


def distant(_, hidden):
    return hidden + nn.functional.pad(hidden, (0, 0, 6, 0))[:, :-6]


def placed(_, hidden):
    return hidden + 1e-8 * torch.arange(hidden.shape[1]).sin()[:, None]


def counted(_, hidden):
    return hidden * (1 + 1e-4 / hidden.shape[1])


def centred(_, hidden):
    return hidden - 1e-5 * hidden.detach().mean(1, keepdim=True)


def quiet_fault(name):
    """Each is too small for a comparison of values to show, or lies where that does not look."""
    outside, kept = torch.ones((), dtype=torch.float64, requires_grad=True), []
    extras = {"faint": faint, "distant": distant, "outside": lambda _, hidden: hidden + outside}
    extras |= {"placed": placed, "placed in bf16": lambda _, hidden: hidden + 1e4 * (placed(_, 0 * hidden)).to(hidden)}
    extras |= {"counted": counted, "centred": centred}
    model, plan, microbatches = build(extras.get(name)), PLAN, batches(4, 16)
    model[1].norm.register_forward_hook(lambda _, __, output: kept.append(output))
    penalties = {"decay": lambda: model[1].norm.weight.square().sum(), "kept": lambda: kept[-1].square().mean()}
    if name == "memory":
        model, plan, microbatches = around(Reading(2)), READING, [signed(*[1] * 7), signed(1, 1, 1)]
    if "bf16" in name:
        model, microbatches = model.bfloat16(), [each.bfloat16() for each in microbatches]
    with pytest.raises(UsageError, match=QUIET[name]), pipeline(model, plan=plan) as pipe:
        pipe.step(microbatches, lambda *given: (loss_fn(*given)[0] + penalties.get(name, int)(), 1))


QUIET = {
    "faint": "block 2 .* mixes the tokens",
    "distant": "block 2 .* neighbours",
    **dict.fromkeys(("placed", "placed in bf16", "counted", "centred"), "block 2 .* reads the positions"),
    "outside": r"block 2 .* a tensor of shape \(\)",
    "decay": "block 3 .* or loss_fn uses 1.norm.weight",
    "kept": "block 3 .* or loss_fn uses a share",
    "memory": "changes what block 1",
}


def unusual_and_quiet():
    unusual(UNUSUAL)
    for name in QUIET:
        quiet_fault(name)


def test_unusual_blocks_are_right_and_quiet_faults_are_refused():
    run_ranks(unusual_and_quiet, 2)
