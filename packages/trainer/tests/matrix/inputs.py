"""The files that the matrix's settings name."""

import json
import random
from pathlib import Path

import torch
from transformers import T5Config, T5ForConditionalGeneration

from packages.trainer.tests.model_samples import pretrained


def tiny_t5(folder, *, tied, head_size=5):
    """With weights far from their start, and a head of its own as T5 1.1 has."""
    torch.manual_seed(0)
    sizes = {"vocab_size": 300, "d_model": 16, "d_kv": head_size, "d_ff": 24, "num_layers": 2, "num_decoder_layers": 1}
    options = {} if tied else {"tie_word_embeddings": False, "feed_forward_proj": "gated-gelu"}
    model = T5ForConditionalGeneration(T5Config(**sizes, **options, num_heads=2, decoder_start_token_id=7)).eval()
    if not tied:
        model.lm_head.weight = torch.nn.Parameter(torch.randn(300, 16))
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return model


def write_inputs():
    """Into the working folder. The held-out records fill one microbatch, so both reductions give one mean."""
    draw = random.Random(0)

    def word():
        return "".join(draw.choices("abcde", k=draw.randint(2, 8)))

    shapes = {"texts": ["text"], "answers": ["prompt", "completion"], "pairs": ["prompt", "chosen", "rejected"]}
    for name, fields in shapes.items():
        for suffix, count in (("", 60), ("-held", 2)):
            records = [{field: word() for field in fields} for _ in range(count)]
            Path(f"{name}{suffix}.jsonl").write_text("\n".join(map(json.dumps, records)))
    Path("empty.yaml").write_text("version: 1\n")
    for level, tied in (("off", False), ("on", True)):
        tiny_t5(f"t5-tied-{level}", tied=tied, head_size=6)
        for family in ("gemma2", "gpt2", "mixtral"):
            pretrained(family, f"{family}-tied-{level}", tie_word_embeddings=tied, vocab_size=261)
