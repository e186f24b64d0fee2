"""`auto` beside torch.distributed.pipelining's best schedule and split, for a Qwen2.5-VL on images of mixed sizes.

torch's stages are cut by hand from the model's own modules, at the same places that `split` offers. They need messages
of one shape, so patches are padded between stages, and never in the arithmetic. Both are given position ids, as a data
loader makes them. torch's masks, windows and rotary tables are made before the clock starts too, and ours in each step.

Each torch schedule is timed on the split that our measured costs balance, and on the fastest of all splits in
simulation. The ends of the stages of the fastest are then moved while time lasts. Every contestant's gradients are
compared with the model's own.
"""

import argparse
import copy
import random
import statistics
import time
from dataclasses import dataclass, replace
from functools import cache
from itertools import combinations, pairwise, product

import torch
import torch.distributed as dist
from _contestants import TORCH_SCHEDULES, torch_placements
from _rounds import alternate, everyones, ratio, say
from torch import nn
from torch.distributed.pipelining import PipelineStage
from torch.distributed.pipelining.schedules import get_schedule_class
from torch.nn import functional
from transformers import Qwen2_5_VLConfig, Qwen2_5_VLForConditionalGeneration
from transformers.vision_utils import get_vision_window_index

from stageloom.core import get_backend
from stageloom.core.testing import run_ranks
from stageloom.models import split
from stageloom.schedules import Pipeline, generate, place, simulate

IMAGE, PATCH, MERGE, HEAD = 1, 14, 2, 64


@dataclass(frozen=True)
class Job:
    frozen: bool = True
    tower_layers: int = 8
    tower_hidden: int = 256
    layers: int = 6
    hidden: int = 256
    vocabulary: int = 2048
    sequence: int = 256
    microbatches: int = 8

    @property
    def blocks(self):
        return self.tower_layers + self.layers + 3

    def model(self):
        pairs = HEAD // 2
        rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [pairs // 4, *[3 * pairs // 8] * 2]}
        text = {"hidden_size": self.hidden, "intermediate_size": 11 * self.hidden // 4, "rope_parameters": rope}
        text |= {"num_attention_heads": self.hidden // HEAD, "num_key_value_heads": self.hidden // HEAD}
        text |= {"num_hidden_layers": self.layers, "vocab_size": self.vocabulary, "bos_token_id": 0, "eos_token_id": 0}
        vision = {"hidden_size": self.tower_hidden, "intermediate_size": 11 * self.tower_hidden // 4}
        vision |= {"depth": self.tower_layers, "num_heads": self.tower_hidden // HEAD, "out_hidden_size": self.hidden}
        vision |= {"fullatt_block_indexes": list(range(3, self.tower_layers, 4))}
        torch.manual_seed(0)
        config = Qwen2_5_VLConfig(text_config=text, vision_config=vision, image_token_id=IMAGE)
        model = Qwen2_5_VLForConditionalGeneration(config).train()
        model.model.visual.requires_grad_(not self.frozen).merger.requires_grad_(True)
        return model

    def data(self, model):
        """Rows of one length, each with one or two images. An image takes 3% to 45% of a row."""
        draw, generator, found = random.Random(0), torch.Generator().manual_seed(0), []
        longest = int((0.45 * self.sequence) ** 0.5)
        for _ in range(self.microbatches):
            sides = [[draw.randint(-(-longest // 4), longest) for _ in "hw"] for _ in range(draw.randint(1, 2))]
            ids, labels = torch.randint(2, self.vocabulary, (2, 1, self.sequence), generator=generator)
            start = 1
            for height, width in sides:
                ids[0, start : start + height * width] = IMAGE
                start += height * width + 1
            grids = torch.tensor([(1, MERGE * height, MERGE * width) for height, width in sides])
            pixels = torch.randn(int(grids.prod(1).sum()), 6 * PATCH**2, generator=generator)
            found.append({"input_ids": ids, "labels": labels, "mm_token_type_ids": (ids == IMAGE).long()})
            found[-1] |= {"pixel_values": pixels, "image_grid_thw": grids}
            found[-1]["position_ids"] = model.model.get_rope_index(ids, (ids == IMAGE).long(), grids)[0]
        return found


def mean_loss(logits, labels):
    return functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


def summed_loss(logits, microbatch):
    labels = microbatch["labels"].flatten()
    return functional.cross_entropy(logits.flatten(0, 1), labels, reduction="sum"), len(labels)


def patches(microbatch):
    return len(microbatch["pixel_values"])


class Plain:
    """The untouched model on these microbatches, by autograd."""

    def __init__(self, model, data):
        self.model, self.data = model, data

    def __call__(self):
        self.model.zero_grad()
        for each in self.data:
            logits = self.model(**{key: each[key] for key in each.keys() - {"labels"}}, use_cache=False).logits
            (mean_loss(logits, each["labels"]) / len(self.data)).backward()


class Ours:
    def __init__(self, job, data, kernels):
        model, self.data = job.model(), data
        by_size = sorted(data, key=patches)
        options = {"samples": [by_size[0], by_size[len(data) // 2], by_size[-1]], "loss_fn": summed_loss}
        self.pipe = Pipeline(split(model), "auto", model=model, microbatches=len(data), kernels=kernels, **options)
        self.parameters = dict(self.pipe.named_parameters())

    def __call__(self):
        self.pipe.zero_grad()
        self.pipe.step(self.data, summed_loss, lambda microbatch: microbatch["labels"].numel())


def layer_arguments(model, data):
    """For each microbatch, the keyword arguments that the model's own forward gives each layer, and the windows."""
    visual, found = model.model.visual, []
    layers = [*visual.blocks, *model.model.language_model.layers]
    hooks = [
        each.register_forward_pre_hook(lambda layer, _, kwargs: found[-1].update({layer: kwargs}), with_kwargs=True)
        for each in layers
    ]
    for each in data:
        order, _ = get_vision_window_index(each["image_grid_thw"], MERGE, visual.window_size, PATCH)
        found.append(
            each | {"order": order, "back": order.argsort(), "places": (each["input_ids"] == IMAGE)[..., None]}
        )
        with torch.no_grad():
            model(**{key: each[key] for key in each.keys() - {"labels"}}, use_cache=False)
    for hook in hooks:
        hook.remove()
    return found


class Chunk(nn.Module):
    """The blocks from `start` to `stop`, which are numbered as `split` numbers them."""

    def __init__(self, model, prepared, start, stop):
        super().__init__()
        visual, text = model.model.visual, model.model.language_model
        join, head = nn.ModuleList([visual.merger, text.embed_tokens]), nn.Sequential(text.norm, model.lm_head)
        self.parts = nn.ModuleList([visual.patch_embed, *visual.blocks, join, *text.layers, head][start:stop])
        self.start, self.stop, self.join = start, stop, len(visual.blocks) + 1
        self.prepared, self.most = prepared, max(map(patches, prepared))
        self.is_frozen = not visual.patch_embed.proj.weight.requires_grad

    def forward(self, hidden, anchor=None, *, index):
        """torch's split backward gives no gradient to a weight unless its stage has an input that wants one.

        So behind a frozen tower, `anchor` is a zero that does, and is added to the merged embeddings.
        """
        given = self.prepared[int(index)]
        anchor = torch.zeros(1, requires_grad=True) if self.start == 0 and self.is_frozen else anchor
        if 0 < self.start <= self.join:
            hidden = hidden[: patches(given)]
        for at, part in enumerate(self.parts, self.start):
            if at == 0:
                hidden = part(given["pixel_values"]).unflatten(0, (-1, MERGE**2))[given["order"]].flatten(0, 1)
            elif at == self.join:
                hidden = part[1](given["input_ids"]).masked_scatter(given["places"], part[0](hidden)[given["back"]])
                hidden = hidden if anchor is None or self.start == 0 else hidden + anchor
            else:
                hidden = part(hidden, **given.get(part, {}))
        if self.stop > self.join:
            return hidden
        padded = functional.pad(hidden, (0, 0, 0, self.most - len(hidden)))
        return padded if anchor is None else (padded, anchor.clone())


class Torch:
    def __init__(self, model, prepared, name, stages):
        self.name, self.stages = name, stages
        own = {
            at: Chunk(model, prepared, *stage[:2]) for at, stage in enumerate(stages) if stage.rank == dist.get_rank()
        }
        held = {id(each) for chunk in own.values() for each in chunk.parameters()}
        self.parameters = {key: each for key, each in model.named_parameters() if id(each) in held}
        built = [PipelineStage(chunk, at, len(stages), get_backend().device) for at, chunk in own.items()]
        self.schedule = get_schedule_class(name)(built if len(built) > 1 else built[0], len(prepared), mean_loss)
        self.index = torch.arange(len(prepared))
        self.targets = torch.cat([each["labels"] for each in prepared]) if len(stages) - 1 in own else None
        self.inputs = [self.index] if 0 in own else []

    @property
    def label(self):
        return f"torch {self.name} {'-'.join(str(stage.stop - stage.start) for stage in self.stages)}"

    def __call__(self):
        for parameter in self.parameters.values():
            parameter.grad = None
        self.schedule.step(*self.inputs, index=self.index, target=self.targets, return_outputs=False)


def checked(contestant, expected):
    """After a first step, whose gradients must be the model's own."""
    contestant()
    found = {name: parameter.grad for name, parameter in contestant.parameters.items()}
    torch.testing.assert_close(found, {name: expected[name] for name in found}, rtol=1e-3, atol=1e-6)
    return contestant


def with_ends(stages, ends):
    return tuple(each._replace(start=a, stop=b) for each, (a, b) in zip(stages, pairwise(ends), strict=True))


def neighbours(stages):
    """With one end between two stages moved by a block."""
    ends = [0, *(stage.stop for stage in stages)]
    for at, move in product(range(1, len(stages)), (-1, 1)):
        moved = with_ends(stages, [end + move * (index == at) for index, end in enumerate(ends)])
        if all(each.start < each.stop for each in moved):
            yield moved


def simulated_best(job, costs):
    """For each schedule that has two stages a rank, the best of all its splits."""

    @cache
    def best(kind):
        schedule = generate(kind, place(kind, 2, job.blocks, stages_per_rank=2), job.microbatches)
        splits = (with_ends(schedule.stages, [0, *ends, job.blocks]) for ends in combinations(range(1, job.blocks), 3))
        return min(splits, key=lambda stages: simulate(replace(schedule, stages=stages), costs).step_time)

    return [(name, best(kind)) for name, kind, counts in TORCH_SCHEDULES if 2 in counts]


def torchs_fastest(job, make, costs, deadline):
    """Its two fastest. The search always tries the first splits, and goes on from the best until `deadline`."""
    entrants, times = {}, {}

    def run(keys):
        entrants.update({key: make(*key) for key in keys if key not in entrants})
        for key, found in alternate({key: entrants[key] for key in keys}, 1).items():
            times[key] = times.get(key, []) + found

    def ranked():
        return sorted(times, key=lambda key: statistics.median(times[key]))

    balanced = [(name, stages) for _, name, stages in torch_placements(job, [costs])]
    run(list(dict.fromkeys(balanced + simulated_best(job, costs))))
    run(ranked()[:5])
    while max(everyones(time.monotonic() < deadline)):
        leaders = dict(reversed(ranked()[:5]))
        near = [(name, each) for name, stages in reversed(leaders.items()) for each in neighbours(stages)]
        if not (untried := [key for key in near if key not in times]):
            break
        run(untried[:2] + ranked()[:1])
    run(ranked()[:4])
    best = {name: entrants[name, stages].label for name, stages in reversed(ranked())}
    say(f"  tried {len(times)} of torch's, and each schedule's best were: {', '.join(reversed(best.values()))}")
    return {entrants[key].label: entrants[key] for key in ranked()[:2]}


def race(job, rounds, search):
    rank, start = dist.get_rank(), time.monotonic()
    get_backend().claim(rank, 2)
    data = job.data(model := job.model())
    say(f"{job}\n  patches in each microbatch: {[patches(each) for each in data]}")
    Plain(reference := copy.deepcopy(model), data)()
    expected = {name: parameter.grad for name, parameter in reference.named_parameters()}
    ours = checked(Ours(job, data, kernels={}), expected)
    schedule = ours.pipe.schedule_for(len(data))
    say(f"  auto: split {schedule.split} on ranks {[stage.rank for stage in schedule.stages]}")
    say(f"  predicted {simulate(schedule, ours.pipe.costs).step_time * 1e3:.1f} ms")
    prepared = layer_arguments(model, data)

    def make(name, stages):
        return checked(Torch(model, prepared, name, stages), expected)

    peers = torchs_fastest(job, make, ours.pipe.costs, start + search)
    share = [each for at, each in enumerate(sorted(data, key=patches)) if (at + 1) // 2 % 2 == rank]
    contestants = {"floor": Plain(reference, share), **peers, "auto": ours}
    contestants["auto, with the backend's kernels"] = checked(Ours(job, data, kernels=None), expected)
    seconds = alternate(contestants, rounds)
    best = min(peers, key=lambda label: statistics.median(seconds[label]))
    say(f"  {'':<48}{'ms':>8}  {'over the floor':<24}  speed against torch's best")
    for label, times in seconds.items():
        figures = f"{statistics.median(times) * 1e3:8.1f}  {ratio(times, seconds['floor']):<24}"
        say(f"  {label:<48}{figures}  {ratio(seconds[best], times)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trained", action="store_true", help="train the tower too")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--search", type=float, default=80, help="seconds from the start to the last move of a split")
    sizes = ("tower_layers", "tower_hidden", "layers", "hidden", "vocabulary", "sequence", "microbatches")
    for size in sizes:
        parser.add_argument(f"--{size.replace('_', '-')}", type=int, default=getattr(Job, size))
    options = parser.parse_args()
    chosen = replace(Job(), frozen=not options.trained, **{size: getattr(options, size) for size in sizes})
    run_ranks(race, 2, chosen, options.rounds, options.search, timeout=3600)
