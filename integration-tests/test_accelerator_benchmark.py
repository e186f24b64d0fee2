"""The accelerator benchmark runs, and keeps its other figures and its time when a contestant fails."""

import json
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks._accelerator.report import as_text, flops_per_token, summarize
from benchmarks._accelerator.turns import Contestant

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"
SHAPE = {"num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 96, "vocab_size": 200}
SHAPE |= {"num_attention_heads": 4, "num_key_value_heads": 2}
#: It plays one round, and then does what its argument says. Its child is in a session of its own, as a rank is.
PLAYER = f"""
import subprocess, sys, time
sys.path.insert(0, {str(BENCHMARKS / "_accelerator")!r})
from turns import Seat
seat, child = Seat(), subprocess.Popen(["sleep", "100"], start_new_session=True)
figures = dict(device="NVIDIA H100 80GB HBM3", torch="2", tokens=1000, peak_bytes=1, first_loss=2, loss=1)
figures |= dict(child=child.pid)
figures |= dict(predicted_step_seconds=3, measured_step_seconds=2, predicted_peak_bytes=9, measured_peak_bytes=10)
while True:
    seat.wait()
    if seat.turn == 2:
        exec(sys.argv[2])
    seat.reply(figures | dict(step_seconds=float(sys.argv[1])))
"""


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_the_three_contestants_do_the_same_work(tmp_path):
    sizes = "--layers 1 --hidden 64 --vocabulary 256 --length 32 --batch 4 --micro-batches 2 --rounds 2 --steps 2"
    command = [sys.executable, BENCHMARKS / "accelerator.py", *sizes.split(), "--compiler", "eager"]
    run = subprocess.run([*command, "--out", tmp_path / "out.json"], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert "Prediction error in time" in run.stdout
    assert "1,000 steps of 4 rows: 1,000 epochs" in run.stdout  # So each of its steps is the plain loops' batch.
    contestants = json.loads((tmp_path / "out.json").read_text())["contestants"]
    ours, compiled, eager = (contestants[name]["turns"] for name in ("stageloom", "compiled", "eager"))
    assert [turn["tokens"] for turn in ours + compiled + eager] == [128] * 9
    assert compiled[-1]["loss"] == pytest.approx(eager[-1]["loss"], abs=2e-3)
    # The trainer draws other initial weights. The plain loops' weights have been to the host and back twice.
    our_gain, their_gain = (turns[-1]["first_loss"] - turns[-1]["loss"] for turns in (ours, eager))
    assert our_gain > 0.03
    assert their_gain == pytest.approx(our_gain, rel=0.25)
    assert abs(contestants["stageloom"]["prediction"]["peak_bytes"]["error"]) < 0.2


def test_a_crash_and_a_hang_spare_the_other_figures(tmp_path):
    parts = {"stageloom": ("0.5", "pass"), "compiled": ("1", "1 / 0"), "eager": ("2", "time.sleep(100)")}
    players = {name: Contestant(tmp_path / name, [sys.executable, "-c", PLAYER, *own]) for name, own in parts.items()}
    try:
        for turn in range(4):
            for name, player in players.items():
                player.play(time.monotonic() + (0.2 if (name, turn) == ("eager", 2) else 100))
    finally:
        for player in players.values():
            player.stop()
    summary = summarize(players, SHAPE, 32, None)
    ours, compiled, eager = summary["contestants"].values()
    assert (ours["failure"], len(ours["turns"]), ours["tokens_per_second"]) == (None, 4, pytest.approx(2000))
    assert ours["mfu"] == pytest.approx(2000 * sum(flops_per_token(SHAPE, 32)) / 989e12)
    assert [each["error"] for each in ours["prediction"].values()] == pytest.approx([0.5, -0.1])
    assert (compiled["our_speed"]["median"], eager["our_speed"]["median"]) == (2, 4)
    text = as_text(summary)
    assert "FAILED: it ended with status 1 in round 2" in text and "ZeroDivisionError" in text
    assert "FAILED: it was stopped in round 2" in text and "most recent call first" in text
    children = {player.replies[0]["child"] for player in players.values()}
    assert {each.info["status"] for each in psutil.process_iter(["status"]) if each.pid in children} <= {"zombie"}


def test_the_flops_are_those_that_torch_counts():
    model = LlamaForCausalLM(LlamaConfig(**SHAPE, attn_implementation="eager"))
    with FlopCounterMode(display=False) as counter:
        model(torch.zeros(3, 32, dtype=torch.long)).logits.sum().backward()
    # torch also counts the product that makes the rotary table, which is a few hundred.
    assert counter.get_total_flops() == pytest.approx(3 * 32 * sum(flops_per_token(SHAPE, 32)), rel=1e-4)
