"""The blocks of `split` on context ranks, against the untouched model in float64."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.nn import functional

from packages.models.tests.tiny import tiny_model
from stageloom.core import RankError, UsageError
from stageloom.core.testing import run_ranks
from stageloom.models import split
from stageloom.schedules import Pipeline, join_tokens, split_tokens

# Its tables change at 16 tokens, which no rank's own tokens reach.
DYNAMIC = {"max_position_embeddings": 16, "rope_parameters": {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 9.0}}


def microbatches():
    """Plain rows, padded ones, and packed documents. The labels count the padding too."""
    torch.manual_seed(0)
    made = [{"input_ids": torch.randint(3, 99, (2, 19)), "labels": torch.randint(99, (2, 19))} for _ in range(3)]
    made[1]["attention_mask"] = torch.tensor([[0] * 3 + [1] * 16, [1] * 14 + [0] * 5])
    made[2]["position_ids"] = torch.tensor([[*range(4), *range(15)], [*range(19)]])
    return made


def loss_fn(logits, batch):
    return functional.cross_entropy(logits.mT, batch["labels"], reduction="sum"), batch["labels"].numel()


def loss_of_a_share(logits, batch):
    losses = functional.cross_entropy(logits.mT, split_tokens(batch["labels"], fill=-100), reduction="none")
    return join_tokens(losses, batch["labels"].shape[1]).sum(), batch["labels"].numel()


def pipeline(model, schedule="1f1b", recompute=None, mesh=None, **options):
    mesh = mesh or DeviceMesh.from_group(dist.new_group(), "cpu", mesh_dim_names=("context",))
    return Pipeline(split(model, **options), schedule, recompute, model=model, mesh=mesh, kernels={})


def compare(model, *arguments, tolerance=1e-12, **options):
    whole, attention = copy.deepcopy(model), model.config._attn_implementation
    for batch in microbatches():
        logits = whole(**{key: value for key, value in batch.items() if key != "labels"}, use_cache=False).logits
        (loss_fn(logits, batch)[0] / 114).backward()
    with pipeline(model, *arguments, **options) as pipe:
        pipe.step(microbatches(), loss_fn if options.get("join_logits", True) else loss_of_a_share)
        for name, each in pipe.named_parameters():
            torch.testing.assert_close(each.grad, whole.get_parameter(name).grad, rtol=0, atol=tolerance, msg=name)
    assert model.config._attn_implementation == attention


def halved(table, *args, **kwargs):
    return tuple(each / 2 for each in type(table).forward(table, *args, **kwargs))


def on_two_ranks():
    model = tiny_model("mistral", num_hidden_layers=2, sliding_window=5, **DYNAMIC).double()
    wrapped = copy.deepcopy(model)
    table = wrapped.model.rotary_emb
    table.forward = forward = partial(halved, table)  # As a precision policy wraps it.
    compare(wrapped, "zb-h1", tolerance=1e-6)  # transformers has its norms in fp32.
    assert table.forward is forward
    compare(tiny_model("gpt2").double().eval(), "1f1b", "full", halves=True, join_logits=False)
    for refused, more, words in (
        (tiny_model("lfm2"), {}, "Lfm2ShortConv looks along a row"),
        (model, {"logits_to_keep": 2}, "the microbatch has logits_to_keep"),
        (model, {"is_causal": False}, "sets is_causal to False"),
    ):
        with pipeline(refused) as pipe, pytest.raises((UsageError, RankError), match=words):
            pipe.evaluate([microbatches()[0] | more])


def test_split_rows_have_the_untouched_models_gradients_or_are_refused():
    run_ranks(on_two_ranks, 2)
