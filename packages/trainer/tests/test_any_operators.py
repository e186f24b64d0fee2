"""Our operators, packing and experts in many architectures, beside the untouched model on each document alone."""

import copy
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize
from transformers import AutoConfig, AutoModelForCausalLM, masking_utils
from transformers.models.llama import modeling_llama
from transformers.models.mixtral import modeling_mixtral

from packages.models.tests.tiny import tiny_config, tiny_model
from packages.trainer.tests.data_samples import jsonl
from packages.trainer.tests.model_samples import assert_near, configured
from stageloom.core import UsageError, get_backend
from stageloom.core.devices import TorchKernels
from stageloom.models._rows import packing
from stageloom.models._rows.packing import forward_arguments
from stageloom.trainer._model.balancing import find_balancing, token_counts
from stageloom.trainer._model.operators import replace_forwards, use_backend_operators
from stageloom.trainer._train import parts

# Longer than the tiny configs' windows, chunks and steps of scale.
PACKED, PADDED = ((5, 1, 13), (11, 4)), ((19,), (6,))


def batch_of(lengths):
    width = max(map(sum, lengths))
    tokens = torch.randint(3, 100, (len(lengths), width), generator=torch.Generator().manual_seed(1))
    return {"input_ids": tokens, "lengths": lengths}


def documents_in(values, lengths):
    return [part for row, sizes in zip(values, lengths, strict=True) for part in row[: sum(sizes)].split(sizes)]


def results(model, logits):
    logits = torch.cat(logits)
    model.zero_grad()
    (logits * torch.randn(logits.shape, generator=torch.Generator().manual_seed(2))).sum().backward()
    gradients = {name: each.grad for name, each in model.named_parameters() if each.grad is not None}
    return logits.detach(), gradients


def compare(stock, cases=(PACKED, PADDED)):
    """Gives the copy that has our operators."""
    model = copy.deepcopy(stock)
    use_backend_operators(model)
    for lengths in cases[bool(model.stageloom_packing.problem) :]:
        batch = batch_of(lengths)
        alone = [
            stock(input_ids=each[None], use_cache=False).logits[0] for each in documents_in(batch["input_ids"], lengths)
        ]
        expected, wanted = results(stock, alone)
        found, gradients = results(model, documents_in(model(**forward_arguments(model, batch)).logits, lengths))
        assert (found - expected).abs().max() <= 3e-5 * expected.abs().max(), f"logits of {lengths}"
        floor = 1e-3 * max(each.abs().max() for each in wanted.values())
        for name, gradient in wanted.items():
            assert (gradients[name] - gradient).abs().max() <= 3e-4 * (gradient.abs().max() + floor), name
    return model


def untouched(kind, **changes):
    model = tiny_model(kind, **changes).eval()
    model.set_attn_implementation("eager")
    return model


def is_replaced(module):
    return type(module).forward.__module__.startswith("stageloom")


# test_model_families.py has the Llamas, the Gemmas, GPT-2 and Mixtral.
KINDS = "phi3 olmo3 granite smollm3 cohere2 gpt_oss deepseek_v3 glm4 qwen2_moe qwen3_next qwen3_5_text llama4_text "
KINDS += "gemma4_text falcon_h1 lfm2 gpt_neox gemma3 mistral3 gpt2 mamba bloom"


@pytest.mark.parametrize("kind", KINDS.split())
def test_packed_documents_run_as_if_alone(kind):
    model = compare(untouched(kind), [PACKED])
    assert model.stageloom_packing.problem is None
    assert model.config.get_text_config()._attn_implementation == "stageloom"
    experts = [each for each in model.modules() if hasattr(each, "has_gate")]
    assert all(each.config._experts_implementation == "stageloom" for each in experts)


@pytest.mark.parametrize("kind", ["roberta", "minimax", "deepseek_v32"])
def test_a_model_that_cannot_be_packed_is_right_padded_and_refuses_packed_rows(kind):
    model = compare(untouched(kind))
    with pytest.raises(UsageError, match="one document a row, because"):
        forward_arguments(model, batch_of(PACKED))


def test_a_model_that_padding_changes_refuses_it():
    with pytest.raises(UsageError, match="padding changes"):
        compare(untouched("cpmant"))


def test_rotary_tables_that_depend_on_the_length_are_each_documents_own():
    rope = {"rope_type": "longrope", "rope_theta": 100.0, "short_factor": [1.0] * 8, "long_factor": [5.0] * 8}
    compare(untouched("phi3", rope_parameters=rope, original_max_position_embeddings=8))


def test_prepare_shows_the_rows_that_training_would_have(tmp_path, monkeypatch):
    tiny_config("llama").save_pretrained(tmp_path)
    config = configured(tmp_path)
    config.data.tokenizer, config.data.path = "bytes", str(jsonl(tmp_path, [{"text": "ab"}] * 8))
    config.evaluation.tokens = 0
    monkeypatch.setattr(packing, "study", lambda _: packing.Study(packing.Packing("it cannot")))
    data = parts.prepare_alone(config, parts.build_objective(config))
    assert len(data.train) == 8 and data.lines[-1].startswith("one document a row")


def test_the_run_turns_packing_off_and_says_so(tmp_path):
    config = configured(tmp_path)
    spec = parts.TransformerSpec(
        config=config.model, head="log_probs", seed=0, blocks=6, vocabulary=128, settings=tiny_config("bart").to_dict()
    )
    objective = parts.build_objective(config)
    (line,) = parts.settle_packing(config, objective, spec).notes
    assert line.startswith("one document a row") and config.data.packing is False
    config.data.packing = True
    with pytest.raises(UsageError, match="cannot take packed rows, because a document's logits depend"):
        parts.settle_packing(config, objective, spec)


@pytest.mark.parametrize("kind", ["gemma2", "llama4_text", "lfm2", "gpt2"])
def test_no_dense_mask_is_built_and_no_value_is_read(kind, monkeypatch):
    """The meta device has no values, so anything that would wait for a device raises."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(tiny_config(kind))
        use_backend_operators(model)
    monkeypatch.delattr(masking_utils, "eager_mask")
    for batch in map(batch_of, (PACKED, PADDED)):
        batch["input_ids"] = batch["input_ids"].to("meta")
        assert model(**forward_arguments(model, batch)).logits.shape == (2, 19, 128)


def test_a_model_of_671_billion_parameters_is_probed():
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model("deepseek_v3"))
    use_backend_operators(model)
    assert model.stageloom_packing.problem is None
    assert model.config._attn_implementation == model.config._experts_implementation == "stageloom"
    assert is_replaced(model.model.norm) and is_replaced(model.model.layers[60].mlp.shared_experts)


def changed(kind, argument, forward):
    return type(kind.__name__, (kind,), {"forward": forward})(argument)


def test_only_modules_that_compute_the_same_are_replaced():
    mlp, norm, config = modeling_llama.LlamaMLP, modeling_llama.LlamaRMSNorm, tiny_config("llama")
    same = [
        mlp(config),
        norm(8),
        changed(mlp, config, lambda m, x: m.down_proj(m.gate_proj(x) * m.act_fn(m.up_proj(x)))),
    ]
    others = [
        changed(mlp, config, lambda m, x: m.down_proj(m.act_fn(m.gate_proj(x).clamp(max=100)) * m.up_proj(x))),
        changed(mlp, config, lambda m, x: 1.001 * mlp.forward(m, x)),
        changed(mlp, config, lambda m, x: nn.functional.dropout(mlp.forward(m, x), 1e-6, m.training)).eval(),
        changed(mlp, config, lambda m, x: m.down_proj(m.act_fn(m.gate_proj(x)).detach() * m.up_proj(x))),
        mlp(tiny_config("llama", hidden_act="gelu")),
        changed(norm, 8, lambda m, x, gate=None: norm.forward(m, x if gate is None else x * gate)),
        changed(norm, 8, lambda m, x: m.weight * x / (x.square().mean(-1, keepdim=True).sqrt() + m.variance_epsilon)),
    ]
    x = torch.randn(3, 64)
    swapped = same[2](x)
    replace_forwards(nn.ModuleList([*same, *others]), config)
    assert [is_replaced(each) for each in (*same, *others)] == [True] * len(same) + [False] * len(others)
    assert_near(same[2](x), swapped, 1e-6)


def test_an_attention_formula_of_the_models_own_is_kept(monkeypatch):
    eager = modeling_llama.eager_attention_forward

    def clamped(module, query, key, value, *args, **kwargs):
        return eager(module, query, key, value.clamp(max=500), *args, **kwargs)

    monkeypatch.setattr(modeling_llama, "eager_attention_forward", clamped)
    model = compare(untouched("llama"))
    assert (model.config._attn_implementation, model.stageloom_packing.problem) == ("stageloom_own", None)


@pytest.mark.parametrize(("kind", "calls"), [("llama", 8), ("gpt_neox", 8), ("cohere2", 0)])
def test_the_backends_rotary_embedding_is_this_models_alone(kind, calls, monkeypatch):
    stock, seen, rotary = untouched(kind), [], type(get_backend()).rotary
    model = compare(stock, [])
    monkeypatch.setattr(type(get_backend()), "rotary", lambda *args: seen.append(1) or rotary(*args))
    for each, expected in ((stock, 0), (model, calls)):
        each(input_ids=batch_of(PADDED)["input_ids"])
        assert len(seen) == expected


def test_experts_offer_their_weight_gradients_and_read_each_weight_once():
    stock = untouched("gpt_oss").double()
    stock.set_experts_implementation("eager")
    own, ours = (model.model.layers[0].mlp for model in (stock, compare(stock, [])))
    offered, reads = [], []
    products = SimpleNamespace(kernels=TorchKernels(), defer=lambda weight, add: offered.append(add) or True)
    weight = ours.experts.gate_up_proj
    weight._products = products
    parametrize.register_parametrization(ours.experts, "down_proj", counter := nn.Identity())
    counter.register_forward_hook(lambda *_: reads.append(1))
    x = 20 * torch.randn(2, 9, 64, dtype=torch.float64)  # It reaches the gate's clamps.
    for mlp in (own, ours):
        mlp(x)[0].square().sum().backward()
    assert (weight.grad, len(offered), len(reads)) == (None, 1, 1)
    offered[0](later := torch.zeros_like(weight))
    assert_near(later, own.experts.gate_up_proj.grad, 1e-12)
    assert_near(ours.experts.parametrizations.down_proj.original.grad, own.experts.down_proj.grad, 1e-12)


@pytest.mark.parametrize("kind", ["gpt_oss", "qwen2_moe", "deepseek_v4"])
def test_the_balancing_loss_is_the_models_own_without_the_padding(kind):
    stock, batch = untouched(kind, router_aux_loss_coef=0.3), batch_of(PADDED)
    model, balancing = compare(stock, []), find_balancing(stock)
    mask = torch.arange(19) < torch.tensor(PADDED)
    expected = stock(input_ids=batch["input_ids"], attention_mask=mask, output_router_logits=True).aux_loss
    with balancing.recording(model) as logits:
        model(**forward_arguments(model, batch))
    tokens = token_counts({"input_ids": torch.empty(len(PADDED), len(logits[0]) // len(PADDED)), "lengths": PADDED})
    load = balancing.add(balancing.add(None, logits[:1], tokens), logits[1:], tokens)
    assert balancing.weight == 0.3
    assert_near(balancing.loss(load), expected, 1e-6)


def test_a_balancing_loss_that_is_not_shown_is_refused(monkeypatch):
    assert find_balancing(untouched("deepseek_v3")) is find_balancing(untouched("llama4_text")) is None
    with pytest.raises(UsageError, match="DeepseekV3ForCausalLM has no balancing loss"):
        find_balancing(untouched("deepseek_v3"), 0.1)
    pooled = modeling_mixtral.load_balancing_loss_func

    def by_layer(logits, *args):
        return sum(pooled((each,), *args) for each in logits) / len(logits)

    monkeypatch.setattr(modeling_mixtral, "load_balancing_loss_func", by_layer)
    assert find_balancing(untouched("mixtral"), 0) is None
    with pytest.raises(UsageError, match="MixtralForCausalLM cannot be computed layer by layer"):
        find_balancing(untouched("mixtral"))
