"""Tiny random checkpoints of every family, and our blocks on one rank in this process."""

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from stageloom.precision import Policy
from stageloom.schedules import Pipeline
from stageloom.trainer._data.tokens.tokenizer import ByteTokenizer
from stageloom.trainer._model.config import ModelConfig
from stageloom.trainer._precision.build import cast_model
from stageloom.trainer._train import parts
from stageloom.trainer._train.configs.schema import Config

VOCABULARY = 600  # Two slices of the head.
SIZES = {"num_hidden_layers": 2, "hidden_size": 16, "num_attention_heads": 4, "max_position_embeddings": 64}
LLAMA = {"intermediate_size": 24, "num_key_value_heads": 2, "head_dim": 8}
WINDOWS = {"sliding_window": 3, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts_per_tok": 2, "router_aux_loss_coef": 0.5}
ROPE = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
FAMILIES = {
    "llama": {
        **LLAMA,
        "tie_word_embeddings": True,
        "rope_parameters": {**ROPE, "original_max_position_embeddings": 16},
    },
    "mistral": {**LLAMA, "sliding_window": 4, "pad_token_id": 1},
    "qwen2": {**LLAMA, **WINDOWS, "use_sliding_window": True},
    "qwen3": LLAMA,
    "gemma": LLAMA,
    "gemma2": {**LLAMA, **WINDOWS, "attn_logit_softcapping": 0.2, "final_logit_softcapping": 2.0},
    "gemma3_text": {**LLAMA, **WINDOWS, "query_pre_attn_scalar": 5},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "mixtral": {**LLAMA, **EXPERTS, "num_local_experts": 4, "sliding_window": 5},
    "qwen3_moe": {**LLAMA, **EXPERTS, "num_experts": 4, "moe_intermediate_size": 8, "mlp_only_layers": [1]},
}


def pretrained(family, folder, auto=AutoModelForCausalLM, shard="1GB", **changes):
    """transformers' own model, with eager attention, and with norms and biases that are not at their start."""
    torch.manual_seed(0)
    tokens = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2}
    config = AutoConfig.for_model(family, **{**SIZES, **tokens, **FAMILIES[family], **changes})
    model = auto.from_config(config, attn_implementation="eager").eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.2 * torch.randn_like(parameter))
    model.save_pretrained(folder, max_shard_size=shard)
    return model


def configured(folder, kind="pretrain", **model):
    config = Config(model=ModelConfig(name=folder and str(folder), **model))
    config.data.sequence_length, config.objective.kind = 32, kind
    config.model.check()
    return config


def built(folder, kind="pretrain", **model):
    return described(configured(folder, kind, **model)).build()


def described(config):
    return parts.describe_model(config, parts.build_objective(config), ByteTokenizer())


def pipeline(model, policy=None, schedule="zb-h1", **options):
    cast_model(model.module, model.blocks, policy or Policy())
    options = {"kernels": {}, "seed": 0, **options}
    return Pipeline(model.blocks, schedule, model=model.module, initialize=model.initialize, **options)


def microbatch(lengths, seed=0, vocabulary=VOCABULARY):
    """Rows with documents of these lengths, a fifth of whose labels are ignored."""
    random = np.random.default_rng(seed)
    shape = len(lengths), max(map(sum, lengths))
    labels, positions = random.integers(vocabulary, size=shape), np.zeros(shape, np.int64)
    labels[random.random(shape) < 0.2] = -100
    for row, own in enumerate(lengths):
        labels[row, sum(own) :] = -100
        positions[row] = np.concatenate([np.arange(n) for n in (*own, shape[1] - sum(own))])
    batch = {"input_ids": torch.tensor(random.integers(vocabulary, size=shape)), "labels": torch.tensor(labels)}
    batch |= {"lengths": lengths, "host_labels": labels, "tokens": int((labels >= 0).sum())}
    return batch | ({"position_ids": torch.tensor(positions)} if max(map(len, lengths)) > 1 else {})


def documents(batch, key="input_ids"):
    rows = zip(batch[key], batch["lengths"], strict=True)
    return [document for row, lengths in rows for document in row[: sum(lengths)].split(lengths)]


def token_loss(log_probs, batch):
    return -log_probs.sum(), batch["tokens"]


def count_tokens(batch):
    return batch["tokens"]


def separate_loss(logits, batch):
    """The summed loss, from the logits of each document run on its own."""
    return torch.nn.functional.cross_entropy(torch.cat(logits), torch.cat(documents(batch, "labels")), reduction="sum")


def logits_of(model, batch):
    return [model(input_ids=document[None]).logits[0] for document in documents(batch)]


def outputs(pipe, batch):
    return pipe.evaluate([batch], return_outputs=True).outputs[0]


def assert_near(found, expected, tolerance, what=""):
    error = (found.double() - expected.double()).norm()
    assert error <= tolerance * expected.double().norm(), f"{what}: {error / expected.norm():.2e}"


def assert_same_gradients(pipe, expected, tolerance):
    found = dict(pipe.named_parameters())
    assert sorted(found) == sorted(name for name, _ in expected.named_parameters())
    for name, parameter in expected.named_parameters():
        assert_near(found[name].grad, parameter.grad, tolerance, name)
