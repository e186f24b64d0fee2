"""Every example config runs as it stands, for a few steps."""

import math
from pathlib import Path

from packages.trainer.tests.model_samples import pretrained

EXAMPLES = Path(__file__).parents[3] / "examples"
LOGGED = {
    "dpo": "rewards/accuracies",
    "lora": "loss",
    "multi_token": "mtp_2_loss",
    "orm": "accuracy",
    "sft": "loss",
    "simpo": "rewards/accuracies",
}


def test_the_examples_train(on_ranks, tmp_path):
    (tmp_path / "examples").symlink_to(EXAMPLES)
    cases = {name: [EXAMPLES / f"{name}.yaml", "train.steps=2", "evaluation.tokens=256"] for name in LOGGED}
    pretrained("llama", tmp_path / "small", max_position_embeddings=1024)
    cases["lora"] += ["model.name=small", "data.tokenizer=bytes", "optimizer.lr=0.02"]
    runs = on_ranks("train", 2, cases)
    for name, run in runs.items():
        first, last = run.metrics
        assert math.isfinite(last[f"held_out_{LOGGED[name]}"]), name
        assert last["held_out_loss"] < first["loss"], name


def test_no_example_is_left_out():
    """The docs' own commands run the quickstart, and the last three have tests of their own."""
    assert {path.stem for path in EXAMPLES.glob("*.yaml")} == {
        *LOGGED,
        "quickstart",
        "mup",
        "sentence_vae",
        "sentence_mim",
    }
