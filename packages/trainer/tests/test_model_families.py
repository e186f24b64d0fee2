"""Every family beside transformers' own eager forward and autograd."""

import pytest
import torch
from transformers import AutoModelForSequenceClassification
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from packages.trainer.tests import model_samples as samples
from packages.trainer.tests.against_transformers import stock_model
from packages.trainer.tests.any_model_runs import through_the_command
from packages.trainer.tests.model_samples import FAMILIES, assert_near, count_tokens, microbatch, token_loss
from stageloom.core import UsageError
from stageloom.core.testing import run_ranks
from stageloom.precision import Policy
from stageloom.trainer._train.float64 import KeepFloat64

BATCHES = [microbatch(((9,), (4,), (1,))), microbatch(((3, 7, 1), (2, 2, 2), (8,)), seed=1)]


def backpropagate(stock, batches):
    """Each document on its own. The balancing loss is transformers' too, over each microbatch's real tokens."""
    total, balancing = 0, torch.zeros(())
    for batch in batches:
        options = {"output_router_logits": True} if hasattr(stock, "num_experts") else {}
        results = [stock(input_ids=document[None], **options) for document in samples.documents(batch)]
        total += samples.separate_loss([result.logits[0] for result in results], batch)
        if options:
            layers = tuple(map(torch.cat, zip(*(result.router_logits for result in results), strict=True)))
            balancing += load_balancing_loss_func(layers, stock.num_experts, 2) / len(batches)
    loss = total / sum(map(count_tokens, batches))
    (loss + 0.5 * balancing).backward()
    return loss.item(), balancing.item()


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_and_gradients(family, tmp_path, monkeypatch):
    stock = samples.pretrained(family, tmp_path, shard="20KB")
    loss, balancing = backpropagate(stock, BATCHES)
    with samples.pipeline(samples.built(tmp_path)) as pipe:
        for longest_masked in (256, 5):
            monkeypatch.setattr("stageloom.core.devices._varlen._LONGEST_MASKED", longest_masked)
            pipe.zero_grad()
            result = pipe.step(BATCHES, token_loss, count_tokens)
            assert result.loss == pytest.approx(loss, rel=1e-6)
            assert result.metrics.get("balancing_loss", 0) == pytest.approx(balancing, rel=1e-5)
            samples.assert_same_gradients(pipe, stock, 1e-4)
        tokens = BATCHES[0]["input_ids"]
        assert_near(samples.outputs(pipe, {"input_ids": tokens}), stock(input_ids=tokens).logits[:, -1], 1e-5)


@pytest.mark.parametrize("family", ["gemma2", "gpt2", "mixtral"])
def test_the_unsplit_model_agrees_to_the_last_bits_in_float64(family, tmp_path):
    samples.pretrained(family, tmp_path)
    model, batch = samples.built(tmp_path), BATCHES[1]
    with samples.pipeline(model, Policy(torch.float64), recompute="full") as pipe, KeepFloat64():
        pipe.step([batch], token_loss, count_tokens)
        found = [parameter.grad for parameter in pipe.parameters()]
        pipe.zero_grad()
        logits, extra = model.run_documents(samples.documents(batch))
        (samples.separate_loss(logits, batch) / batch["tokens"] + extra).backward()
        for gradient, (name, parameter) in zip(found, pipe.named_parameters(), strict=True):
            assert_near(gradient, parameter.grad, 1e-12, name)


@pytest.mark.parametrize("family", ["llama", "gemma2", "gemma3_text", "gpt2", "mixtral"])
@pytest.mark.parametrize(("dtype", "kept"), [("bf16", []), ("fp16", ["lm_head"]), ("fp16", ["*.0.mlp", "*.1.*attn"])])
def test_in_16_bits(family, dtype, kept, tmp_path):
    # With every expert chosen, rounding cannot send a token another way.
    stock = samples.pretrained(family, tmp_path, **({"num_local_experts": 2} if family == "mixtral" else {}))
    loss, _ = backpropagate(stock, BATCHES)
    policy = Policy(dtype, reduce_dtype="fp32", keep_fp32=kept)
    with samples.pipeline(samples.built(tmp_path), policy) as pipe:
        assert pipe.step(BATCHES, token_loss, count_tokens, loss_scale=256).loss == pytest.approx(loss, rel=3e-3)
        found = torch.cat([pipe_parameter.grad.flatten() for _, pipe_parameter in sorted(pipe.named_parameters())])
        expected = torch.cat([parameter.grad.flatten() for _, parameter in sorted(stock.named_parameters())])
        assert found.dtype is torch.float32
        assert_near(found / 256, expected, 0.08 if dtype == "bf16" else 0.01)


@pytest.mark.parametrize("family", ["qwen3", "gemma3_text", "gpt2"])
def test_the_score_is_read_at_each_rows_end_in_fp32(family, tmp_path):
    stock = samples.pretrained(family, tmp_path, AutoModelForSequenceClassification, num_labels=1, pad_token_id=None)
    batch = BATCHES[0]
    expected = torch.cat(samples.logits_of(stock, batch))
    expected.square().sum().backward()
    with samples.pipeline(samples.built(tmp_path, "orm")) as pipe:
        assert_near(samples.outputs(pipe, batch), expected, 1e-5)
        pipe.step([batch], lambda scores, _: (scores.square().sum(), 1))
        samples.assert_same_gradients(pipe, stock, 1e-4)
    with samples.pipeline(samples.built(tmp_path, "orm"), Policy("bf16")) as pipe:
        scores = samples.outputs(pipe, batch)
        assert torch.equal(dict(pipe.named_parameters())["score.weight"], stock.score.weight)
        assert not torch.equal(scores, scores.bfloat16().float())
        assert_near(scores, expected, 0.05)


def gradients_on_a_rank(folders):
    found = []
    for folder, schedule, recompute in zip(folders, ("zb-v", "1f1b"), ("advance", "none"), strict=True):
        with samples.pipeline(samples.built(folder), None, schedule, recompute=recompute) as pipe:
            pipe.step(BATCHES, token_loss, count_tokens)
            found.append({name: parameter.grad for name, parameter in pipe.named_parameters()})
    return found


def test_the_experts_load_and_a_tied_head_cross_ranks(tmp_path):
    stocks = {tmp_path / family: samples.pretrained(family, tmp_path / family) for family in ("mixtral", "gemma2")}
    ranks = run_ranks(gradients_on_a_rank, 2, list(stocks))
    for stock, *held in zip(stocks.values(), *ranks, strict=True):
        backpropagate(stock, BATCHES)
        assert {name for own in held for name in own} == dict(stock.named_parameters()).keys()
        for name, gradient in (item for own in held for item in own.items()):
            assert_near(gradient, stock.get_parameter(name).grad, 1e-4, name)


@pytest.mark.parametrize("family", ["mistral", "gemma3_text", "gpt2", "mixtral"])
def test_from_scratch_follows_transformers(family, tmp_path):
    config = samples.pretrained(family, tmp_path, hidden_size=64).config
    (tmp_path / "model.safetensors").unlink()
    expected = samples.AutoModelForCausalLM.from_config(config)
    model = samples.built(tmp_path, from_scratch=True)
    with samples.pipeline(model):
        for name, parameter in expected.named_parameters():
            found = torch.std_mean(model.module.get_parameter(name))
            torch.testing.assert_close(found, torch.std_mean(parameter), rtol=0, atol=5e-3, msg=name)
        for name, buffer in expected.named_buffers():
            assert torch.equal(model.module.get_buffer(name), buffer)


def test_dropout_is_off_unless_asked_for(tmp_path):
    samples.pretrained("gpt2", tmp_path)
    losses = []
    for dropout in (0.0, None, 0.1):
        with samples.pipeline(samples.built(tmp_path, dropout=dropout)) as pipe:
            losses.append(pipe.step(BATCHES, token_loss).loss)
            without = pipe.eval().evaluate(BATCHES, token_loss).loss
    assert without == losses[0] != losses[1] == losses[2]


@pytest.mark.parametrize(
    ("model_type", "is_fused"), [("granite", True), ("gemma3n_text", True), ("phi", False), ("zaya", True)]
)
def test_what_follows_the_head_and_what_lies_between_the_layers(model_type, is_fused, tmp_path):
    """A scale, a cap with state that layers share, a bias, and weights of the module around the layers."""
    sizes = {"vocab_size": samples.VOCABULARY}
    stock = stock_model(model_type, **sizes | ({"vocab_size_per_layer_input": 600} if "gemma" in model_type else {}))
    stock.save_pretrained(tmp_path)
    model, batch = samples.built(tmp_path, balancing_weight=0), BATCHES[0]
    (samples.separate_loss(samples.logits_of(stock, batch), batch) / batch["tokens"]).backward()
    with samples.pipeline(model) as pipe:
        pipe.step([batch], token_loss, count_tokens)
        found, expected = ({n: p.grad for n, p in each.named_parameters()} for each in (pipe, stock))
        torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-5)
        tokens = batch["input_ids"]
        assert_near(samples.outputs(pipe, {"input_ids": tokens}), stock(input_ids=tokens).logits[:, -1], 1e-5)
    assert model.blocks[-1].is_fused == is_fused


def test_multi_token_prediction_is_refused_where_layers_share_state(tmp_path):
    stock_model("gemma4_text", vocab_size=300).save_pretrained(tmp_path)
    with pytest.raises(UsageError, match=r"mtp_depth.*gemma4_text.*more than one hidden state"):
        samples.built(tmp_path).parts()


@pytest.mark.slow
def test_a_hybrid_with_experts_through_the_command(tmp_path):
    through_the_command("qwen3_next", tmp_path, "model.lora_rank=4")
