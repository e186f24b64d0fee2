"""Flat rows and shared prompts, beside the untouched model in float64 on each prompt and answer alone."""

import copy
from collections import Counter

import pytest
import torch
from transformers.models.llama import modeling_llama
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from packages.trainer.tests import model_samples as samples
from packages.trainer.tests.test_any_operators import results, untouched
from stageloom.core import UsageError
from stageloom.models._rows import masks
from stageloom.models._rows.packing import forward_arguments, study
from stageloom.trainer._model.operators import use_backend_operators, use_own_operators
from stageloom.trainer._train.float64 import KeepFloat64

# The tiny configs' windows are 8: prompts are longer and shorter, and so are answers.
SHARED = ((11, 3, 9), (5,), (1, 2, 1, 10, 4), (4, 2), (6, 1, 5, 3))


def flat(groups):
    lengths = sum(groups, ())
    tokens = torch.randint(3, 60, (1, sum(lengths)), generator=torch.Generator().manual_seed(1))
    return {"input_ids": tokens, "lengths": (lengths,)} | ({"shared": groups} if len(lengths) > len(groups) else {})


def sequences(groups):
    """Where in the row the tokens of each prompt and answer are."""
    stretches = iter(torch.arange(sum(map(sum, groups))).split(sum(groups, ())))
    for group in groups:
        prompt, *answers = (next(stretches) for _ in group)
        yield from [torch.cat([prompt, each]) for each in answers] or [prompt]


def compare(stock, model, groups, tolerance=1e-10):
    batch = flat(groups)
    alone = [stock(input_ids=batch["input_ids"][:, each], use_cache=False).logits[0] for each in sequences(groups)]
    (logits,) = model(**forward_arguments(model, batch)).logits
    (expected, wanted), (found, gradients) = (
        results(stock, alone),
        results(model, [logits[i] for i in sequences(groups)]),
    )
    assert (found - expected).abs().max() <= tolerance * expected.abs().max(), "logits"
    largest = max(each.abs().max() for each in wanted.values())
    for name, gradient in wanted.items():
        assert (gradients[name] - gradient).abs().max() <= tolerance * largest, name


def with_operators(stock, use=use_backend_operators):
    use(model := copy.deepcopy(stock))
    return model


@pytest.mark.parametrize(
    ("kind", "use"),
    [
        *((kind, use_backend_operators) for kind in ("llama", "mistral", "gemma2", "gpt_oss", "gpt2")),
        ("gemma2", use_own_operators),
    ],
)
def test_each_answer_runs_as_if_alone_with_its_prompt(kind, use):
    stock = untouched(kind).double()
    stock.set_experts_implementation("eager")
    model = with_operators(stock, use)
    with KeepFloat64():
        compare(stock, model, SHARED)


@pytest.mark.parametrize("kind", ["llama4_text", "lfm2", "bloom", "gpt_neo"])
def test_a_model_that_counts_or_convolves_does_not_share(kind):
    model = with_operators(untouched(kind))
    assert model.stageloom_packing.problem is None
    with pytest.raises(UsageError, match="cannot share a prompt"):
        forward_arguments(model, flat(SHARED))


@pytest.mark.parametrize("kind", ["gpt_neo", "mpt"])
def test_a_row_is_no_wider_than_attentions_own_table(kind):
    compare(stock := untouched(kind), model := with_operators(stock), ((70,), (58,)), 1e-4)
    with pytest.raises(UsageError, match="at most 128 tokens in a row"):
        forward_arguments(model, flat(((70,), (59,))))


def test_alibi_counts_from_each_documents_start():
    """Counted from the row's, a late document's would be rounded away in bfloat16."""
    model, biases = with_operators(untouched("bloom")).bfloat16(), []
    model.transformer.h[0].register_forward_pre_hook(lambda *given: biases.append(given[2]["alibi"]), with_kwargs=True)
    for groups in (((300,), (9,)), ((9,),)):
        model(**forward_arguments(model, flat(groups)))
    assert torch.equal(biases[0][..., 300:], biases[1])


def test_the_probe_finds_positions_that_go_by_the_row(monkeypatch):
    """Rotary attention goes by distance, so documents are still right."""
    own = modeling_llama.LlamaRotaryEmbedding.forward

    def by_row(self, x, position_ids):
        return own(self, x, torch.arange(x.shape[1])[None])

    monkeypatch.setattr(modeling_llama.LlamaRotaryEmbedding, "forward", by_row)
    packing = study(untouched("llama").config).packing
    assert (packing.problem, packing.shares) == (None, False)


def test_prompts_are_shared_only_up_to_where_rotary_tables_change():
    rope = {"rope_type": "longrope", "rope_theta": 100.0, "short_factor": [1.0] * 8, "long_factor": [5.0] * 8}
    stock = untouched("phi3", rope_parameters=rope, original_max_position_embeddings=20)
    compare(stock, model := with_operators(stock), (*SHARED, (25,)), 1e-4)
    with pytest.raises(UsageError, match="beyond 20 tokens"):
        forward_arguments(model, flat(((11, 3, 10),)))
    with pytest.raises(UsageError, match="must group its lengths"):
        forward_arguments(model, flat(SHARED) | {"shared": SHARED[::-1]})


def test_blocks_give_the_balancing_loss_of_whole_sequences_and_make_tables_once(tmp_path, monkeypatch):
    stock, made = samples.pretrained("mixtral", tmp_path), Counter()
    batch = samples.microbatch((sum(SHARED, ()),)) | {"shared": SHARED}
    del batch["position_ids"]
    outputs = [stock(input_ids=batch["input_ids"][:, each], output_router_logits=True) for each in sequences(SHARED)]
    layers = tuple(map(torch.cat, zip(*(each.router_logits for each in outputs), strict=True)))
    expected = load_balancing_loss_func(layers, stock.num_experts, 2)
    (0.5 * expected + 0 * outputs[0].logits.sum()).backward()
    model = samples.built(tmp_path)
    for owner, name in ((type(model.module.model.rotary_emb), "forward"), (masks, "_causal")):
        own = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, own=own, name=name, **k: made.update([name]) or own(*a, **k))
    with samples.pipeline(model) as pipe:
        made.clear()
        result = pipe.step([batch], lambda *given: (0 * samples.token_loss(*given)[0], 1), lambda _: 1)
        assert result.metrics["balancing_loss"] == pytest.approx(expected.item(), rel=1e-5)
        samples.assert_same_gradients(pipe, stock, 1e-4)
    assert made == {"forward": 1, "_causal": 1}
