"""model.compile: the untouched model's gradients, a W that has work, and graphs that serve every length and layer."""

import os
from dataclasses import replace

import pytest
import torch
from torch import nn

from packages.trainer.tests import model_samples as samples
from stageloom.core import UsageError, get_backend
from stageloom.core.testing import run_ranks
from stageloom.precision import Policy
from stageloom.schedules import Pipeline
from stageloom.schedules._runtime.utils.internals import is_compiled
from stageloom.trainer._model import compiling
from stageloom.trainer._model.blocks import EmbeddingBlock
from stageloom.trainer._precision.build import cast_model
from stageloom.trainer._train.configs.load import load_config
from stageloom.trainer._train.identity import check_same_job, config_record, identify
from stageloom.trainer._train.pipeline.blocks import build_blocks
from stageloom.trainer._train.trainer import prepare_job

# The first row is as long as the model is wide.
DOCUMENTS = [(9, 7), (5,), (3, 4, 10), (8,), (2, 2), (20, 3, 1, 7), (2,), (12, 12), (31, 33), (1, 1, 2)]
MICROBATCHES = [samples.microbatch((lengths,), seed) for seed, lengths in enumerate(DOCUMENTS)]


def pipeline(folder, policy, *, compiled=True, recompute="none", split=None, **keys):
    model = samples.built(folder, **keys)
    cast_model(model.module, model.blocks, policy)
    if compiled:
        compiling.compile_layers(model.blocks[1:-1])
    options = {"model": model.module, "initialize": model.initialize, "kernels": {}, "seed": 0}
    pipe = Pipeline(model.blocks, "zb-h1", recompute, split=split, **options)
    pipe.train()
    return pipe


def step(pipe, microbatches):
    return pipe.step(microbatches, samples.token_loss, samples.count_tokens)


def _with_inductor(folder):
    from torch._dynamo.utils import counters

    from stageloom.schedules._runtime.stage.block_stage import BlockStage

    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder / "inductor")
    # Finding the processor's vector instructions would take much of the time.
    compiling.COMPILER["options"] |= {"cpp.vec_isa_ok": False}
    pipe = pipeline(folder, Policy(torch.float64), split=[1, 3])  # Only one rank has to compile.
    run, changed = BlockStage.weight_gradients, []
    matrices = [each for name, each in pipe.named_parameters() if name.endswith("proj.weight")]

    def watched(stage, microbatch):
        before = [0 if each.grad is None else each.grad.clone() for each in matrices]
        run(stage, microbatch)
        changed.append(sum(bool((each.grad != old).any()) for each, old in zip(matrices, before, strict=True)))

    BlockStage.weight_gradients = watched
    step(pipe, MICROBATCHES[:1] * 2)
    graphs = counters["stats"]["unique_graphs"]
    pipe.zero_grad()
    changed.clear()
    step(pipe, MICROBATCHES)
    gradients = {name: each.grad for name, each in pipe.named_parameters()}
    return gradients, changed, graphs, counters["stats"]["unique_graphs"]


@pytest.mark.slow
def test_inductor_gives_the_untouched_models_gradients_with_deferred_weights_and_no_graph_for_a_length(tmp_path):
    model = samples.pretrained("llama", tmp_path).double()
    total = sum(samples.separate_loss(samples.logits_of(model, each), each) for each in MICROBATCHES)
    (total / sum(each["tokens"] for each in MICROBATCHES)).backward()
    ranks = run_ranks(_with_inductor, 2, tmp_path, timeout=170)
    for gradients, *_ in ranks:
        for name, gradient in gradients.items():  # transformers computes norms and softmaxes in fp32.
            samples.assert_near(gradient, model.get_parameter(name).grad, 1e-5, name)
    _, changed, first, later = ranks[1]
    assert changed == [2 * 7] * len(MICROBATCHES)
    # Two layers share the graphs before, inside and after their attention.
    assert 0 < first == later <= 4


@pytest.fixture
def graphs(monkeypatch):
    """Those that dynamo makes. They are run as they are, which is quick."""
    made = []
    monkeypatch.setattr(compiling, "COMPILER", {"backend": lambda graph, _: made.append(str(graph.graph)) or graph})
    torch.compiler.reset()
    compiling._compiled.cache_clear()
    yield made
    compiling._compiled.cache_clear()


def test_layers_share_their_graphs_under_lora_in_bf16_and_dropout_repeats(tmp_path, graphs):
    samples.pretrained("llama", tmp_path, num_hidden_layers=3)
    keys = {"lora_rank": 2, "lora_dropout": 0.3, "lora_targets": ["down_proj"], "recompute": "full"}
    plain, ours = (
        pipeline(tmp_path, Policy("bf16", reduce_dtype="fp32"), compiled=compiled, **keys) for compiled in (False, True)
    )
    for pipe in (plain, ours):
        for parameter in pipe.parameters():  # Dynamo must not see an fp32 gradient of a bf16 weight.
            parameter.grad = torch.zeros(parameter.shape) if parameter.requires_grad else None
        step(pipe, MICROBATCHES[:4])
    # The MLP's three products and the adapter's two, in the first layer, whose input needs no gradient, and the others.
    assert [graph.count("stageloom.linear") for graph in graphs].count(5) == 2
    for found, expected in zip(ours.parameters(), plain.parameters(), strict=True):
        if expected.requires_grad:
            samples.assert_near(found.grad, expected.grad, 0.05)


def test_a_mixture_keeps_its_balancing_loss_and_its_graphs(tmp_path, graphs):
    samples.pretrained("mixtral", tmp_path)
    plain, ours = (pipeline(tmp_path, Policy(), compiled=compiled) for compiled in (False, True))
    for microbatches in (MICROBATCHES[:1], MICROBATCHES[1:4]):
        graphs.clear()
        assert step(ours, microbatches).objective == pytest.approx(step(plain, microbatches).objective, rel=1e-5)
    assert not graphs
    samples.assert_same_gradients(ours, plain, 1e-4)


class ByDocument(nn.Module):
    def forward(self, hidden, batch):
        return torch.cat([each.cumsum(1) for each in hidden.split(batch["lengths"][0], 1)], 1)


def test_a_block_that_keeps_recompiling_is_named(graphs, monkeypatch):
    monkeypatch.setattr(compiling, "_MOST_GRAPHS", 2)
    compiling.compile_layers([block := ByDocument()])
    pipe = Pipeline([EmbeddingBlock(nn.Embedding(samples.VOCABULARY, 4)), block], "1f1b", kernels={})
    with pytest.raises(UsageError, match="has compiled ByDocument 2 times"):
        pipe.evaluate(MICROBATCHES, samples.token_loss)


def test_a_module_that_reads_its_mask_is_told_from_one_that_hands_it_on():
    from transformers.models.doge.modeling_doge import DogeAttention, DogeDecoderLayer

    assert compiling._reads_mask(DogeAttention)
    assert not compiling._reads_mask(DogeDecoderLayer)


def test_the_key_reaches_the_layers_and_not_the_reference_or_the_runs_identity(config_file, graphs):
    plain, job = (prepare_job(load_config(config_file, [f"model.compile={on}"])) for on in ("false", "true"))
    reference = replace(job, model=replace(job.model, is_reference=True))
    found = [[is_compiled(part) for part in build_blocks(each)[1][1].children()] for each in (job, plain, reference)]
    assert list(map(any, found)) == [True, False, False]
    saved = {"config": config_record(plain.config), "identity": identify(plain)}
    check_same_job(saved, config_record(job.config), identify(job), config_file)


def test_what_cannot_be_compiled_is_refused(config_file, monkeypatch):
    def refused(words, *overrides):
        with pytest.raises(UsageError, match=f"model.compile.*{words}"):
            prepare_job(load_config(config_file, ["model.compile=true", *overrides]))

    refused("parallel.tensor=2", "parallel.tensor=2")
    refused("model.quantize", "model.name=any", "model.quantize=nf4")
    monkeypatch.setattr("torch._inductor.config.cpp.cxx", (str(config_file.with_name("missing")),))
    refused(r"C\+\+ compiler")
    monkeypatch.setattr(get_backend(), "name", "ascend")
    refused("ascend backend")
