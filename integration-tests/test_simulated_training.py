"""`stageloom train` on simulated NPUs, in every layout, beside a run on the CPU."""

import importlib
import json
import random

import pytest

from packages.trainer.tests.faults import events, planted
from packages.trainer.tests.forked import Command

machine = importlib.import_module("integration-tests.simulated_npu.machine")
pytestmark = pytest.mark.skipif(not machine.is_possible(), reason="this torch has an accelerator already")

STEPS = 3
MISTRAL = {"model_type": "mistral", "sliding_window": 5, "tie_word_embeddings": True, "vocab_size": 264}
MISTRAL |= {"num_hidden_layers": 2, "hidden_size": 16, "intermediate_size": 16, "head_dim": 4}
MISTRAL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2}
CONFIG = f"""
model: {{name: ./mistral, from_scratch: true}}
data: {{path: text.jsonl, tokenizer: bytes, sequence_length: 24}}
train: {{steps: {STEPS}, global_batch: 5, micro_batch: 2}}
optimizer: {{lr: 1e-2}}
parallel: {{pipeline: 1, data: 1, tensor: 1, shard: none}}
pipeline: {{schedule: 1f1b, kernels: torch}}
precision: {{dtype: fp32}}
evaluation: {{tokens: 24}}
recovery: {{memory_dir: memory, max_restarts: 0}}
"""
#: Of the losses, and of the gradients' norms.
TOLERANCES = {"fp32": (1e-5, 1e-4), "fp16": (1e-3, 1e-2), "bf16": (5e-3, 5e-2)}
#: The devices, the dtype and the settings. The test of running out of memory shards the optimizer.
LAYOUTS = {
    "one device": (1, "fp32", ""),
    "pipeline": (2, "fp16", "parallel.pipeline=2 pipeline.schedule=zb-v"),
    "data": (2, "fp32", "parallel.data=2"),
    "sharded weights": (2, "bf16", "parallel.data=2 parallel.shard=weights"),
    "sequence": (2, "fp32", "parallel.tensor=2 parallel.sequence=true pipeline.schedule=zb-h1"),
    "context": (4, "fp32", "parallel.context=2 parallel.pipeline=2 pipeline.recompute=full"),
    "all": (8, "bf16", "parallel.pipeline=2 parallel.data=2 parallel.tensor=2 parallel.shard=weights"),
    "shared device": (1, "fp16", "parallel.pipeline=2 parallel.data=2 parallel.shard=optimizer"),
}


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    folder, draw, started = tmp_path_factory.mktemp("simulated"), random.Random(0), []
    (folder / "mistral").mkdir()
    (folder / "mistral/config.json").write_text(json.dumps(MISTRAL))
    (folder / "config.yaml").write_text(CONFIG)
    texts = ("".join(draw.choices("abc d", k=draw.randint(2, 15))) for _ in range(200))
    (folder / "text.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))

    def run(variables, code, *settings):
        name = f"run{len(started)}"
        started.append(Command(folder, name, ["train", "config.yaml", f"run.dir={name}", *settings], code, variables))
        started[-1].process.join(300)  # Eight ranks on two cores can take longer than a command is given.
        return started[-1].succeeds(), started[-1].metrics(name)

    run.folder = folder
    yield run
    for command in started:
        command.kill()


@pytest.fixture(scope="module")
def on_the_cpu(train):
    return train({"STAGELOOM_BACKEND": "cpu"}, "")[1]


def assert_alike(found, expected, dtype):
    loss, norm = TOLERANCES[dtype]
    assert len(found) == STEPS
    for key, tolerance in (("loss", loss), ("grad_norm", norm)):
        assert [each[key] for each in found] == pytest.approx([each[key] for each in expected], rel=tolerance), key
    assert found[-1]["held_out_loss"] == pytest.approx(expected[-1]["held_out_loss"], rel=loss)


@pytest.mark.timeout(480)
@pytest.mark.parametrize("layout", [pytest.param(each, marks=[pytest.mark.slow] * (each == "all")) for each in LAYOUTS])
def test_a_layout_trains_as_the_cpu_does(train, on_the_cpu, tmp_path, layout):
    devices, dtype, settings = LAYOUTS[layout]
    npus, settings = machine.Machine(tmp_path, devices), [*settings.split(), f"precision.dtype={dtype}"]
    settings += ["precision.loss_scale=256"] * (dtype == "fp16")
    assert_alike(train(npus.variables, npus.LOAD, *settings)[1], on_the_cpu, dtype)
    assert npus.violations() == []
    assert {entry["context"] for own in npus.entries("context").values() for entry in own} == set(range(devices))
    assert bool(npus.entries("calls")) == (devices > 1), "HCCL carries everything, unless ranks share a device"
    kernels = {
        (entry["attention"], entry["sparse_mode"]) for own in npus.entries("attention").values() for entry in own
    }
    assert ("TND", 4) in kernels, "packed rows with a window are one call"


@pytest.mark.timeout(480)
def test_expert_ranks_train_as_the_cpu_does(train, tmp_path):
    """In two chunks, with a recomputation, and with one microbatch more on the first replica."""
    (train.folder / "mixtral").mkdir()
    mixtral = MISTRAL | {"model_type": "mixtral", "num_local_experts": 3, "router_aux_loss_coef": 0.1}
    (train.folder / "mixtral/config.json").write_text(json.dumps(mixtral))
    expected = train({"STAGELOOM_BACKEND": "cpu"}, "", "model.name=./mixtral")[1]
    npus = machine.Machine(tmp_path, 4)
    chunks = "from stageloom.schedules._runtime.parallel import expert_dispatch; expert_dispatch.CHUNKED_BYTES = 0"
    settings = "model.name=./mixtral parallel.pipeline=2 parallel.data=2 parallel.expert=2 pipeline.recompute=full"
    found = train(npus.variables, npus.LOAD + chunks, *settings.split())[1]
    assert_alike(found, expected, "fp32")
    assert [each["expert_load"] for each in found] == [each["expert_load"] for each in expected]
    assert npus.violations() == []


def test_a_killed_rank_is_restarted_from_host_memory(train, on_the_cpu, tmp_path):
    npus = machine.Machine(tmp_path)
    code = npus.LOAD + planted(("kill", 1, "forward", STEPS))
    settings = "parallel.pipeline=2", "recovery.max_restarts=1", "recovery.snapshot_every=1"
    (log := train.folder / "events").unlink(missing_ok=True)
    command, found = train(npus.variables, code, *settings)
    assert_alike(found, on_the_cpu, "fp32")
    assert "restart 1 of 1: rank 1 was killed" in command.err
    again = [event["step"] for event in events(log) if event["attempt"] and "step" in event]
    assert again in ([3], [2, 3]), "the copy of step 2 may still have been in flight"
    assert npus.violations() == []


def test_running_out_of_memory_loses_no_step_and_the_run_goes_on(train, on_the_cpu, tmp_path):
    npus = machine.Machine(tmp_path)
    code = npus.LOAD + planted(("memory", 1, "forward", STEPS))
    settings = "parallel.data=2", "parallel.shard=optimizer", "recovery.snapshot_every=100"
    command, found = train(npus.variables, code, *settings)
    assert_alike(found, on_the_cpu, "fp32")
    for line in (", pinned", "replanned    rank 1 ran out of memory", "resumed      step 2, from host memory"):
        assert line in command.out
    assert npus.violations() == []
