"""Distils a teacher into the quickstart's small Llama, with an objective of its own.

    python examples/distillation.py HuggingFaceTB/SmolLM2-135M
    python examples/distillation.py my-model data.path=book.txt train.steps=1000

The teacher is a hub name or a folder, and settings follow it as they do on the command line.
"""

import sys
from pathlib import Path

import torch
from torch.nn.functional import kl_div
from transformers import AutoModelForCausalLM

from stageloom.core import add_metric
from stageloom.trainer import Objective, Trainer, load_config


class Distillation(Objective):
    """The KL divergence from the teacher's softened predictions, at each position that has a label."""

    def __init__(self, teacher, temperature=2.0):
        self.name, self.temperature, self.teacher = teacher, temperature, None

    def loss(self, logits, microbatch):
        if self.teacher is None:  # Only the ranks with the last block come here.
            self.teacher = AutoModelForCausalLM.from_pretrained(self.name).to(logits.device).eval()
        with torch.no_grad():
            # From the positions, the teacher too keeps packed documents apart.
            taught = self.teacher(microbatch["input_ids"], position_ids=microbatch.get("position_ids"), use_cache=False)
        student = (logits / self.temperature).log_softmax(-1)
        teacher = (taught.logits[..., : logits.shape[-1]].to(student) / self.temperature).log_softmax(-1)
        labelled = microbatch["labels"] != -100
        add_metric("agreement", ((student.argmax(-1) == teacher.argmax(-1)) & labelled).sum(), microbatch["tokens"])
        divergence = kl_div(student, teacher, reduction="none", log_target=True).sum(-1)
        return self.temperature**2 * (divergence * labelled).sum(), microbatch["tokens"]

    def count(self, microbatch):
        return microbatch["tokens"]


teacher, *settings = sys.argv[1:]
own = ["run.dir=runs/distillation", f"data.tokenizer={teacher}", *settings]
trainer = Trainer(load_config(Path(__file__).with_name("quickstart.yaml"), own), objective=Distillation(teacher))
print(f"held-out divergence: {trainer.fit()['held_out_loss']:.4f}")
