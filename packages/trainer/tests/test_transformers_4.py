"""Exports, loaded by transformers 4.57 and by 5. `./dev transformers-4` installs the older one apart and runs this."""

import json
import os
import subprocess
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from packages.trainer.tests import model_samples as samples
from packages.trainer.tests.data_samples import chat, jsonl, saved_tokenizer
from stageloom.trainer._export.writers import ExportOptions
from stageloom.trainer._workflows.export import export

pytestmark = pytest.mark.skipif("TRANSFORMERS_4" not in os.environ, reason="run `./dev transformers-4`")

MESSAGES = chat("the cat sat", "on the mat", "the cat", "sat")
LOAD = """
import json, sys, torch, transformers
assert transformers.__version__.startswith("4.57")
found = {}
for folder in sys.argv[2:]:
    tokens = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(json.loads(sys.argv[1]))
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    found[folder] = tokens, model(torch.tensor([tokens])).logits.detach(), model.generation_config.eos_token_id
torch.save(found, "found.pt")
"""


def as_published(path):
    """Llama 3's own config.json has the older names."""
    settings = json.loads(path.read_text())
    rope = settings.pop("rope_parameters")
    path.write_text(json.dumps(settings | {"rope_theta": rope.pop("rope_theta"), "rope_scaling": rope}))


def test_both_releases_read_the_same_model(on_ranks, tmp_path):
    job = [f"data.path={jsonl(tmp_path, [{'messages': MESSAGES}] * 4)}", "objective.kind=sft", "train.steps=1"]
    job += ["data.sequence_length=64", "evaluation.tokens=0", "pipeline.schedule=1f1b"]
    cases = {}
    for name in ("llama-3", *samples.FAMILIES):
        folder, tokenizer = saved_tokenizer(tmp_path / "bases" / name)
        family = name.removesuffix("-3")
        changes = {} if family == "gpt2" or "rope_parameters" in samples.FAMILIES[family] else {"rope_theta": 77.0}
        samples.pretrained(family, folder, vocab_size=len(tokenizer), **changes)
        cases[name] = [*job, f"model.name={folder}"]
    as_published(tmp_path / "bases/llama-3/tokenizer/config.json")
    cases["lora"] = [*cases["llama-3"], "model.lora_rank=2"]
    cases["from-scratch"] = [*job, f"data.tokenizer={folder}"]
    on_ranks("train", 1, cases)
    exports = [str(tmp_path / "exports" / name) for name in cases]
    for name in cases:
        export(tmp_path / name, tmp_path / "exports" / name, ExportOptions())
    older = os.environ | {"PYTHONPATH": os.environ["TRANSFORMERS_4"]}
    subprocess.run([sys.executable, "-c", LOAD, json.dumps(MESSAGES), *exports], env=older, cwd=tmp_path, check=True)
    found = torch.load(tmp_path / "found.pt")
    for folder in exports:
        tokens, logits, ends = found[folder]
        model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
        assert tokens == AutoTokenizer.from_pretrained(folder).apply_chat_template(MESSAGES, return_dict=False)
        assert ends == model.generation_config.eos_token_id
        samples.assert_near(logits, model(torch.tensor([tokens])).logits, 1e-5, folder)
