"""A published model, by its hub name, beside transformers' own forward and autograd."""

import pytest
import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM

from packages.trainer.tests import model_samples as samples
from stageloom.core.testing import run_ranks

NAME = "HuggingFaceTB/SmolLM2-135M"
BATCHES = [samples.microbatch(lengths, seed, 49_152) for seed, lengths in enumerate([((7, 3),), ((5,),)])]


def compare_on_a_rank():
    stock = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32, attn_implementation="eager")
    total = sum(samples.separate_loss(samples.logits_of(stock, batch), batch) for batch in BATCHES)
    loss = total / sum(map(samples.count_tokens, BATCHES))
    loss.backward()
    with samples.pipeline(samples.built(NAME), schedule="zb-h1", recompute="advance") as pipe:
        assert pipe.step(BATCHES, samples.token_loss, samples.count_tokens).loss == pytest.approx(loss.item(), abs=1e-4)
        for name, parameter in pipe.named_parameters():
            samples.assert_near(parameter.grad, stock.get_parameter(name).grad, 1e-3, name)
        tokens = BATCHES[1]["input_ids"]
        samples.assert_near(samples.outputs(pipe, {"input_ids": tokens}), stock(tokens).logits[:, -1], 1e-4)
        return {name for name, _ in pipe.named_parameters()}


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_tied_weights_on_two_ranks_give_the_unsplit_logits_and_gradients():
    try:
        snapshot_download(NAME, allow_patterns=["*.json", "*.safetensors"])
    except Exception as error:
        pytest.skip(f"{NAME} cannot be downloaded here: {error}")
    first, second = run_ranks(compare_on_a_rank, 2, timeout=300)
    assert first & second == {"model.embed_tokens.weight"}
    assert len(first | second) == 30 * 9 + 2
