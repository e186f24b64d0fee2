"""Runs a model's blocks in a Pipeline, beside a copy of the untouched model."""

import copy
import re
from contextlib import suppress

import torch
import torch.distributed as dist

from packages.models.tests.tiny import tiny_config, tiny_model
from stageloom.core import UsageError
from stageloom.models import split
from stageloom.models._halves import Half
from stageloom.models._probes import _arguments, _layouts, _token_counts, _with_text
from stageloom.schedules import Pipeline

#: Of the largest value in a tensor. In fp32, since many models' kernels and routers take nothing wider.
TOLERANCE = 1e-5


def microbatches():
    """Three shapes: plain, padded on the right, and padded on the left. Two are longer than the sliding windows."""
    generator = torch.Generator().manual_seed(0)
    found = [{"input_ids": torch.randint(3, 100, shape, generator=generator)} for shape in ((2, 13), (3, 7), (1, 18))]
    found[1]["attention_mask"] = (torch.arange(7) < torch.tensor([[7], [4], [5]])).long()
    found[2]["attention_mask"] = (torch.arange(18) >= 2).long()[None]
    return [{**each, "labels": torch.randint(3, 100, each["input_ids"].shape, generator=generator)} for each in found]


def with_images(model):
    """Text alone, and then other numbers and sizes of images than `split` tries. Only their layout is its guess."""
    for layout in _layouts(model.config, _arguments(model.forward)):
        with suppress(Exception):
            found = microbatches()[:1]
            for sizes in ([(3, 1), (2, 2)], [(1, 3)], [(1, 1), (3, 2), (1, 2), (2, 1)]):
                images = layout(sizes)
                found.append(_with_text(model, images, _token_counts(model, images), min(len(sizes), 2)))
                found[-1].pop("logits_to_keep", None)
                with torch.no_grad():
                    model(**found[-1], use_cache=False)
                found[-1]["labels"] = found[-1]["input_ids"].flip(1) % 100
            return found
    raise ValueError("no made-up images fit it")


def loss_fn(logits, microbatch):
    labels = microbatch["labels"].masked_fill(microbatch.get("attention_mask", torch.tensor(1)) == 0, -100).flatten()
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels, reduction="sum"), (labels != -100).sum()


def own_step(model, batches):
    """The logits. The gradients are left in the model."""
    inputs = [{key: value for key, value in each.items() if key != "labels"} for each in batches]
    logits = [model(**each, use_cache=False).logits for each in inputs]
    totals, counts = zip(*map(loss_fn, logits, batches), strict=True)
    sum(totals).backward()
    for parameter in model.parameters():  # Afterwards, as a pipeline does, so that the two round alike.
        if parameter.grad is not None:
            parameter.grad /= sum(counts)
    return [each.detach() for each in logits]


def error_of(found, expected, floor=0.0):
    found, expected = (torch.zeros(()) if each is None else each for each in (found, expected))
    error = (found - expected).abs().max() / max(float(expected.abs().max()), floor, 1e-30)
    return float(error.nan_to_num(torch.inf))


def worst_error(pipe, reference, logits, batches):
    """Over the logits and all ranks' gradients. A parameter that is on no rank counts as infinitely wrong."""
    pipe.step(batches, loss_fn)
    gradients = {name: parameter.grad for name, parameter in reference.named_parameters()}
    floor = 1e-3 * max(float(each.abs().max()) for each in gradients.values() if each is not None)
    errors = {name: error_of(parameter.grad, gradients[name], floor) for name, parameter in pipe.named_parameters()}
    errors = [item for each in pipe.gather(errors) for item in each.items()]
    lost = {name for name, gradient in gradients.items() if gradient is not None} - {name for name, _ in errors}
    outputs = pipe.evaluate(batches, return_outputs=True).outputs
    return max(*(error for _, error in errors), *map(error_of, outputs, logits), torch.inf if lost else 0)


def dropouts(model_type):
    """A pipeline draws other masks than one model does."""
    settings = vars(tiny_config(model_type).get_text_config(decoder=True))
    return [name for name, value in settings.items() if re.search("drop|jitter", name) and type(value) is float]


def compare(model_type, halves=False, images=False):
    """A verdict, and the error or the reason. Every rank calls it."""
    batches = microbatches()
    try:
        with torch.device("meta"):
            assert (size := tiny_model(model_type, images).num_parameters()) < 2e7, (
                f"its tiny config has {size:,} parameters"
            )
        model = tiny_model(model_type, images, **dict.fromkeys(dropouts(model_type), 0.0)).train()
        if images:
            batches = with_images(copy.deepcopy(model).eval())
            for module in model.modules():  # The tower's too.
                rates = (name for name, value in vars(module).items() if type(value) is float and "drop" in name)
                vars(module).update(dict.fromkeys([*rates, *["p"] * isinstance(module, torch.nn.Dropout)], 0.0))
        reference = copy.deepcopy(model)
        logits = own_step(reference, batches)
        assert all(each.isfinite().all() for each in logits), "its logits are not finite"
    except Exception as error:
        return "does not run", f"{type(error).__name__}: {error}"
    try:
        blocks = split(model, halves=halves, images=images)
    except UsageError as error:
        return "refused", str(error).partition("exactly: ")[2]
    if halves and not any(isinstance(block, Half) for block in blocks):
        return "stays whole", ""
    errors = []
    # The second puts a message between every two blocks of a model of four layers.
    stages = min(len(blocks) // dist.get_world_size(), 5 if halves or images else 3)
    try:
        for options in (
            {"schedule": "zb-h1"},
            {"schedule": "interleaved", "stages_per_rank": stages, "recompute": "full"},
        ):
            with Pipeline(blocks, model=model, kernels={}, timeout=60, **options) as pipe:
                errors.append(worst_error(pipe, reference, logits, batches))
                pipe.zero_grad()
    except Exception as error:
        return "WRONG", f"{type(error).__name__}: {error}"
    return "exact" if max(errors) <= TOLERANCE else "WRONG", max(errors)
