"""Blocks, run one after the other, beside the model's own forward."""

import copy
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from packages.models.tests.tiny import tiny_config, tiny_model
from stageloom.core import Step, UsageError
from stageloom.core._internal import running
from stageloom.models import split

TOKENS = torch.randint(3, 100, (2, 11), generator=torch.Generator().manual_seed(0))
BATCH = {"input_ids": TOKENS, "attention_mask": (torch.arange(11) < torch.tensor([[11], [6]])).long()}


def through(blocks, microbatch):
    value = microbatch
    for block in blocks:
        value = block(value, batch=microbatch)
    return value


def assert_exact(model, blocks, microbatch=BATCH):
    results = []
    for run in (lambda: through(blocks, microbatch), lambda: model(**microbatch, use_cache=False).logits):
        torch.manual_seed(1)
        logits = run()
        leaves = [each for each in (*model.parameters(), *microbatch.values()) if each.requires_grad]
        results.append([logits, *torch.autograd.grad(logits.sin().sum(), leaves, materialize_grads=True)])
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("model_type", ["granite", "gemma4_text", "zamba2", "gpt2", "mistral3"])
def test_logits_and_gradients_are_the_models_to_the_bit_with_dropout_too(model_type):
    model = tiny_model(model_type)
    blocks = split(model, images=False)
    assert len(blocks) == 6
    assert_exact(model.train(), blocks)
    assert_exact(model.eval(), blocks, {"input_ids": TOKENS[:1, :5]})


def test_only_what_later_blocks_need_is_handed_on():
    first, second = split(tiny_model("gemma2"))[:2]
    assert second(first(BATCH), BATCH).shape == (2, 11, 64)


def test_the_tables_are_made_once_a_microbatch():
    model, calls = tiny_model("llama"), []
    blocks = split(model)
    model.model.rotary_emb.register_forward_hook(lambda *_: calls.append(1))
    through(blocks, BATCH)
    assert len(calls) == 1


def test_embeddings_packed_positions_and_autocast():
    model = tiny_model("granite")
    blocks = split(model)
    assert_exact(model, blocks, {"inputs_embeds": torch.randn(2, 5, 64, requires_grad=True)})
    assert_exact(model, blocks, {"input_ids": TOKENS, "position_ids": torch.arange(11).expand(2, -1) % 4})
    with torch.autocast("cpu", cache_enabled=False):
        assert_exact(model, blocks)
    assert_exact(model.bfloat16(), blocks)


def test_adapters_and_transformers_own_checkpointing():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["q_proj", "lm_head"], init_lora_weights=False, task_type="CAUSAL_LM")
    model = peft.get_peft_model(tiny_model("llama"), config).train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    assert_exact(model, split(model))


def test_a_large_model_on_the_meta_device_is_checked_without_its_weights():
    sizes = {"hidden_size": 16384, "intermediate_size": 53248, "num_attention_heads": 128, "vocab_size": 128256}
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(LlamaConfig(**sizes, num_hidden_layers=3))
        assert len(split(model)) == 5
    assert all(parameter.is_meta for parameter in model.parameters())


@pytest.mark.parametrize("model_type", ["gemma3n_text", "llama"])
def test_a_copy_of_a_meta_block_gets_the_models_own_initial_values(model_type):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(tiny_config(model_type))
    block = copy.deepcopy(split(model)[0]).to_empty(device="cpu")
    for module in list(block.modules())[:0:-1]:
        module.reset_parameters()
    real = split(AutoModelForCausalLM.from_config(tiny_config(model_type)))[0]
    torch.testing.assert_close(dict(block.named_buffers()), dict(real.named_buffers()))
    assert block.embed_tokens.weight.std().item() == pytest.approx(0.02, rel=0.1)
    assert all(tensor.is_meta for tensor in (*model.parameters(), *model.buffers()))


def leaves_a_note(model):
    note = SimpleNamespace()
    model.model.layers[0].register_forward_hook(lambda _, __, output: vars(note).update(hidden=output))
    model.model.layers[2].register_forward_hook(lambda _, __, output: output + note.hidden.mean())


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hidden):
        return hidden.clone()

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def around_the_layers(change):
    def hook(_, __, output):
        output.last_hidden_state = change(output.last_hidden_state)

    return lambda model: model.model.register_forward_hook(hook)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (leaves_a_note, "depends on more than its arguments"),
        (around_the_layers(lambda hidden: hidden if hidden.sum() > 0 else -hidden), "branches on an activation"),
        (around_the_layers(lambda hidden: (hidden + (shift := torch.ones(64)), shift.zero_())[0]), "other logits"),
        (around_the_layers(Reversed.apply), "other gradients"),
        (around_the_layers(lambda hidden: torch.zeros(hidden.shape).add_(hidden)), "in place"),
        (lambda model: setattr(model.config, "output_router_logits", True), "balancing loss would be lost"),
    ],
)
def test_what_cannot_be_cut_is_refused(change, reason):
    change(model := tiny_model("llama"))
    with pytest.raises(UsageError, match=reason):
        split(model)


def test_layerdrop_is_refused_unless_it_is_off():
    split(tiny_model("opt"))
    with pytest.raises(UsageError, match="LayerDrop"):
        split(tiny_model("opt", layerdrop=0.1))


@pytest.mark.parametrize(
    ("microbatch", "reason"),
    [
        ({"input_ids": TOKENS, "pixel_values": torch.zeros(2, 3, 32, 32)}, "vision_tower"),
        ({"input_ids": TOKENS, "use_cache": True}, "no cache"),
        ({"input_ids": TOKENS, "output_router_logits": True}, "balancing loss would be lost"),
        ({"tokens": TOKENS}, "needs input_ids"),
        (TOKENS, "must be a dict"),
    ],
)
def test_a_microbatch_that_the_cut_does_not_cover_is_refused(microbatch, reason):
    with pytest.raises(UsageError, match=reason):
        through(split(tiny_model("gemma3"), images=False), microbatch)


def test_hooks_that_last_for_one_forward_and_modules_that_come_after_the_cut_are_refused():
    peft = pytest.importorskip("peft")
    lora = partial(peft.LoraConfig, target_modules=["q_proj", "lm_head"], task_type="CAUSAL_LM")
    with pytest.raises(UsageError, match="hooks on its modules only while it runs"):
        split(peft.get_peft_model(tiny_model("llama"), lora(alora_invocation_tokens=[101])))
    blocks = split(model := tiny_model("llama"))
    peft.get_peft_model(model, lora())
    with pytest.raises(UsageError, match="lm_head has been replaced"):
        through(blocks, BATCH)


def test_an_adapter_on_the_meta_device_starts_as_pefts_does():
    peft = pytest.importorskip("peft")

    def reset(**settings):
        with torch.device("meta"):
            base = AutoModelForCausalLM.from_config(tiny_config("llama"))
        block = split(peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj"], **settings)))[1]
        for module in reversed(list(block.layer.to_empty(device="cpu").modules())):
            getattr(module, "reset_parameters", int)()
        return block.layer.self_attn.q_proj

    layer = reset()
    assert layer.lora_A.default.weight.all() and not layer.lora_B.default.weight.any()
    with pytest.raises(UsageError, match="only plain LoRA"):
        reset(use_dora=True)


def test_a_table_that_remembers_is_refused_where_a_microbatch_would_meet_it_twice():
    def step(*lengths):
        rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 50.0}
        blocks = split(tiny_model("llama", max_position_embeddings=4, rope_parameters=rope))
        batches = [{"input_ids": TOKENS[:, :length]} for length in lengths]
        with running(Step()):  # Two stages on one rank.
            states = [blocks[0](each) for each in batches]
            return blocks[1](states[0], batches[0])

    assert torch.equal(step(6, 6), step(6))
    with pytest.raises(UsageError, match="rotary_emb remembers earlier microbatches"):
        step(6, 11)


def test_token_types_that_only_follow_the_embeddings_shape_are_real():
    """The trainer's masks call the model's mask function inside the layers."""
    first = split(tiny_model("git"))[0]
    assert [node.target for node in first.record(BATCH).nodes[:2]] == ["git.embeddings", "git.encoder.layer.0"]


def test_a_layer_that_returns_something_new_is_noticed():
    blocks = split(model := tiny_model("falcon_h1"))
    model.model.layers[1].register_forward_hook(lambda _, __, output: (*output, output[0]))
    with pytest.raises(UsageError, match=r"model\.layers\.1 has returned another structure"):
        through(blocks, BATCH)
