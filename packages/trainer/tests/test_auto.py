"""The dtype and the layout that a config leaves to the machine."""

import itertools
import json
import os
import random
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest
from torch.distributed import HashStore, TCPStore

from packages.trainer.tests.model_samples import pretrained
from stageloom.core import BackendError, UsageError, get_backend
from stageloom.profiler import Layout, Repeats, price, write_plan
from stageloom.trainer._distributed import torchrun
from stageloom.trainer._train.auto import machine as machine_module
from stageloom.trainer._train.auto.estimate import estimate_job
from stageloom.trainer._train.auto.machine import Machine, _probe_apart, describe_devices, of_ranks
from stageloom.trainer._train.auto.resolve import EarlierRun, resolve, resolve_on
from stageloom.trainer._train.configs.load import config_text, load_config
from stageloom.trainer._train.job import read_job
from stageloom.trainer._train.pipeline.blocks import build_blocks
from stageloom.trainer._train.pipeline.measure import profile_model
from stageloom.trainer._train.trainer import prepare_job
from stageloom.trainer._workflows.profile.request import ProfileRequest, measure

EXAMPLES, NO_FILE, GIB = Path(__file__).parents[3] / "examples", Path(os.devnull), 2**30
DATA = ["data.path=builtin:python-docs", "data.tokenizer=bytes", "evaluation.tokens=0"]
TINY = [*DATA, "model.hidden_size=16", "model.num_hidden_layers=2", "data.sequence_length=16"]
CPU = Machine("a processor", [0], memory=8 * GIB)
LLAMA_70B = json.loads((EXAMPLES / "llama-70b.json").read_text())
LLAMA_8B = LLAMA_70B | {"num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 14336}
LLAMA_8B |= {"num_attention_heads": 32}


def gpus(count, hosts=None, memory=79, name="NVIDIA H100 80GB HBM3"):
    return Machine(name, [count] * (hosts or 1), True, memory * GIB, [count] * (hosts or 0))


def sizes(job):
    parallel = job.config.parallel
    return parallel.pipeline, parallel.data, parallel.tensor


def on(machine, *settings, file=NO_FILE, earlier=None):
    return resolve_on(read_job(load_config(file, settings), weights=False), machine, earlier or EarlierRun())


@pytest.fixture
def named(tmp_path):
    """The settings for a hub model of some shape, of which only the config exists."""

    def settings(shape, length=4096):
        (tmp_path / "config.json").write_text(json.dumps(shape))
        return [*DATA, f"model.name={tmp_path}", f"data.sequence_length={length}", "train.micro_batch=1"]

    return settings


@pytest.mark.parametrize(
    ("settings", "on_cpu", "on_four"),
    [
        ([], (1, 1, 1), (1, 4, 1)),
        (["parallel.pipeline=2"], (2, 1, 1), (2, 1, 1)),
        (["parallel.pipeline=1"], (1, 1, 1), (1, 1, 1)),
        (["parallel.shard=weights"], (1, 1, 1), (1, 4, 1)),
        (["parallel.tensor=2", "parallel.data=Auto"], (1, 1, 2), (1, 2, 2)),
        (["parallel.data=2", "parallel.shard=auto"], (1, 2, 1), (1, 2, 1)),
        (["parallel.cpu_pipeline=2"], (2, 1, 1), (1, 4, 1)),
        (["parallel.cpu_pipeline=2", "parallel.data=2"], (2, 2, 1), (1, 2, 1)),
        (["parallel.cpu_pipeline=2", "parallel.pipeline=1"], (1, 1, 1), (1, 1, 1)),
        (["run.dir=runs/${parallel.data}"], (1, 1, 1), (1, 1, 1)),
    ],
)
def test_what_is_given_keeps_its_meaning_and_the_rest_is_chosen(tmp_path, settings, on_cpu, on_four):
    jobs = [on(machine, *TINY, *settings) for machine in (CPU, gpus(4))]
    assert [(sizes(job), job.config.precision.dtype) for job in jobs] == [(on_cpu, "fp32"), (on_four, "bf16")]
    assert ("parallel.shard=weights" in settings) == (jobs[1].config.parallel.shard == "weights")
    # What a run stores leaves nothing to the next machine.
    (stored := tmp_path / "stored.yaml").write_text(config_text(jobs[1].config))
    assert on(CPU, file=stored).config == jobs[1].config


@pytest.mark.parametrize(
    ("setting", "key"),
    [
        ("parallel.data=auto", "parallel.data"),
        ("parallel.cpu_pipeline=2", "parallel.pipeline"),
        ("precision.dtype=auto", "precision.dtype"),
    ],
)
def test_a_reference_to_what_is_open_is_refused(setting, key):
    with pytest.raises(UsageError, match=f"refers to {key}, which as auto is not known"):
        load_config(NO_FILE, [*DATA, setting, f"run.dir=runs/${{{key}}}"])


def test_a_reference_to_the_dtype_names_the_one_that_runs():
    for settings, dtype in (([], "fp32"), (["precision.dtype=fp16"], "fp16")):
        config = on(gpus(1), *TINY, "run.dir=runs/${precision.dtype}", *settings).config
        assert (config.run.dir, config.precision.dtype) == (f"runs/{dtype}", dtype)


def test_a_missing_schedule_file_is_not_blamed_on_the_number_of_ranks():
    with pytest.raises(UsageError, match=r"missing\.json"):
        on(gpus(2, hosts=1), *TINY, "pipeline.schedule=missing.json")


def test_a_plan_leaves_no_size_to_the_planner(tmp_path):
    profile = estimate_job(on(gpus(1), *TINY, "train.micro_batch=4"), gpus(1), [1])
    write_plan(path := tmp_path / "plan.json", price(profile, Layout(micro_batch=4, schedule="gpipe"), global_batch=16))
    assert sizes(on(gpus(4), *TINY, f"pipeline.plan={path}")) == (1, 1, 1)
    with pytest.raises(UsageError, match=r"decides parallel\.tensor"):
        on(gpus(4), *TINY, f"pipeline.plan={path}", "parallel.tensor=auto")


@pytest.mark.parametrize(
    ("settings", "ranks"), [([], 2), (["parallel.tensor=4"], 4), (["parallel.tensor=4", "parallel.pipeline=auto"], 4)]
)
def test_a_profile_shares_no_device(settings, ranks, tmp_path, monkeypatch):
    monkeypatch.setattr(get_backend(), "device_count", lambda: 4)
    monkeypatch.setattr(machine_module, "_probe_apart", lambda *_: gpus(4))
    monkeypatch.setattr("stageloom.trainer._launch.ranks.launch", lambda *_, ranks: ranks)
    assert measure(NO_FILE, [*TINY, *settings], ProfileRequest(tmp_path, "", "", [1], Repeats()), None) == ranks


@pytest.mark.parametrize("broken", [False, True])
def test_hosts_of_one_device_agree_though_their_launcher_gives_no_local_rank(broken, monkeypatch):
    job, store, own = read_job(load_config(NO_FILE, TINY)), HashStore(), threading.local()
    store.set_timeout(timedelta(seconds=30))

    def probe(start, stop, local_ranks):
        assert (start, stop, local_ranks) == (0, 1, 1)
        if broken and own.rank:
            raise BackendError("the device cannot be used")
        return gpus(1)

    class Environment:
        get = {}.get

        def __contains__(self, name):
            return True

        def __getitem__(self, name):
            return {"RANK": str(own.rank), "WORLD_SIZE": "2"}[name]

    class Rounds:
        def __next__(self):
            return next(own.rounds)

    def on_host(rank):
        own.rank, own.rounds = rank, itertools.count()
        return resolve(job)

    monkeypatch.setattr(torchrun, "os", SimpleNamespace(environ=Environment()))
    monkeypatch.setattr(torchrun, "_ROUNDS", Rounds())
    monkeypatch.setattr(torchrun, "_store", lambda _: store)
    monkeypatch.setattr(socket, "gethostname", lambda: f"host{own.rank}")
    monkeypatch.setattr(get_backend(), "device_count", lambda: 1)
    monkeypatch.setattr(machine_module, "_probe_apart", probe)
    monkeypatch.setattr("stageloom.trainer._train.auto.resolve.resolve_on", lambda job, machine, *_: machine)
    with ThreadPoolExecutor(2) as hosts:
        for found in [hosts.submit(on_host, rank) for rank in range(2)]:
            if broken:
                assert str(found.exception()) == "on host1, the device cannot be used"
            else:
                assert found.result() == gpus(1, hosts=2)


@pytest.mark.parametrize(
    ("machine", "saved", "dtype", "why"),
    [
        (replace(gpus(1), has_bf16=False), None, "fp32", "a device lacks bf16"),
        (gpus(1), "fp32", "fp32", "as when the run was saved"),
        (CPU, "bf16", "bf16", "as when the run was saved"),
        (replace(gpus(1), has_bf16=False), "bf16", "fp32", "the run was saved in bf16, but a device lacks bf16"),
    ],
)
def test_a_run_that_moves_keeps_its_dtype_or_says_why_not(machine, saved, dtype, why):
    job = on(machine, *TINY, earlier=EarlierRun(saved))
    assert (job.config.precision.dtype, job.reasons.dtype) == (dtype, why)
    assert on(machine, *TINY, "precision.dtype=fp16", earlier=EarlierRun(saved)).config.precision.dtype == "fp16"


def test_unlike_hosts_count_as_the_weakest_and_their_devices_are_named():
    new, old = gpus(4), replace(gpus(1, memory=16), has_bf16=False)
    machine = of_ranks([new, new, old, old, old], [0, 1, 0, 1, 2])
    assert (machine.has_bf16, machine.memory) == (False, 16 * GIB)
    idle, shared = describe_devices(machine, 5)
    assert idle == "devices 2 to 3 of host 0 are idle"
    assert shared.startswith("device 0 of host 1 is shared: 3 ranks on 1")
    assert describe_devices(gpus(2), 2) == describe_devices(CPU, 2) == []


def test_a_device_that_cannot_be_claimed_is_named():
    with pytest.raises(UsageError, match=r"devices cannot be used \(device 1: "):
        _probe_apart(0, 2, local_ranks=1)


# The two that are left out would download a model.
@pytest.mark.parametrize("name", sorted({path.stem for path in EXAMPLES.glob("*.yaml")} - {"distill", "images"}))
def test_an_example_shares_no_device_and_gives_each_replica_work(name, named, monkeypatch):
    monkeypatch.chdir(EXAMPLES.parent)
    smol = {"model_type": "llama", "hidden_size": 576, "num_attention_heads": 9, "num_key_value_heads": 3}
    smol |= {"num_hidden_layers": 30, "intermediate_size": 1536, "vocab_size": 49152, "tie_word_embeddings": True}
    hub = [each for each in named(smol) if "model." in each or "tokenizer" in each] if name == "lora" else []
    job = read_job(load_config(EXAMPLES / f"{name}.yaml", hub), weights=False)
    assert sizes(resolve_on(job, CPU, EarlierRun())) == (1 if name == "mup" else 2, 1, 1)
    for count in (1, 2, 8):
        chosen, replicas = resolve_on(job, gpus(count), EarlierRun()), min(count, job.config.train.microbatches)
        parallel = chosen.config.parallel
        assert (parallel.data, parallel.tensor, chosen.config.precision.dtype) == (replicas, 1, "bf16")
        assert ["lower train.micro_batch" in each for each in chosen.reasons.devices] == [True] * (
            parallel.ranks != count
        )
        assert name != "lora" or replicas == count


@pytest.mark.parametrize(
    ("shape", "parameters", "machine"),
    [(LLAMA_8B, 8.03e9, gpus(8)), (LLAMA_8B, 8.03e9, gpus(8, memory=44, name="L40S")), (LLAMA_70B, 70.6e9, gpus(8, 4))],
)
def test_a_large_model_gets_every_device_and_room_for_its_state(named, shape, parameters, machine):
    job = on(machine, *named(shape), "train.global_batch=64")
    pipeline, data, tensor = sizes(job)
    sharded = data if job.config.parallel.shard == "optimizer" else 1
    assert pipeline * data * tensor == sum(machine.accelerators)
    assert parameters * (2 + 4 + 12 / sharded) / (pipeline * tensor) < 0.8 * machine.memory
    assert "planner's choice" in job.reasons.layout
    assert tensor == 1 or "H100" in machine.hardware, "a device with no sheet may have slow links"


def test_frozen_weights_need_no_optimizer_state(named):
    settings, machine = named(LLAMA_8B, 1024), gpus(2, memory=44)
    assert sizes(on(machine, *settings, "model.lora_rank=16")) == (1, 2, 1)
    assert "none is estimated to fit" in on(machine, *settings).reasons.layout
    # 16 GB of weights do not fit beside anything else in 16 GiB.
    assert sizes(on(machine, *settings, "model.lora_rank=16", "pipeline.memory_limit=16GiB"))[1] == 1


def test_each_ranks_own_limit_decides_the_layout(named):
    settings, machine = [*named(LLAMA_8B, 1024), "model.lora_rank=16"], gpus(2, memory=44)
    assert sizes(on(machine, *settings, "pipeline.memory_limit=[40GiB,30GiB]")) == (1, 2, 1)
    # Neither replicas nor tensor ranks can give the second less than half of the 16 GB.
    job = on(machine, *settings, "pipeline.memory_limit=[40GiB,6GiB]")
    assert (sizes(job), "planner's choice" in job.reasons.layout) == ((2, 1, 1), True)


def test_unlike_cards_get_a_pipeline_where_alike_ones_get_replicas(named):
    settings = [*named(LLAMA_8B, 1024), "model.lora_rank=16", "model.quantize=nf4", "train.global_batch=32"]
    fast, slow = ("NVIDIA GeForce RTX 4090", 23 * GIB), ("NVIDIA GeForce RTX 3060", 11 * GIB)
    alike, unlike = (Machine(fast[0], [2], True, other[1], cards=[fast, other]) for other in (fast, slow))
    assert sizes(on(alike, *settings)) == (1, 2, 1)
    job = on(unlike, *settings)
    assert sizes(job) == (2, 1, 1)
    assert "RTX 4090 + GeForce RTX 3060" in job.reasons.layout


def test_a_model_that_may_update_its_buffers_gets_replicas_only_if_asked(tmp_path):
    (source := tmp_path / "normed.py").write_text(
        "from torch import nn\n"
        "def blocks(vocabulary):\n"
        "    return [nn.Embedding(vocabulary, 16), nn.BatchNorm1d(16), nn.Linear(16, vocabulary)]\n"
    )
    settings = [*TINY, f"model.function={source}:blocks"]
    assert sizes(on(gpus(2, hosts=1), *settings)) == (2, 1, 1)
    assert sizes(on(gpus(4, hosts=1), *settings, "parallel.pipeline=1", "parallel.data=auto")) == (1, 4, 1)
    with pytest.raises(UsageError, match="their own copy of model"):
        on(gpus(4, hosts=1), *settings)


def test_the_trainer_accepts_whatever_is_chosen():
    draw, refused = random.Random(0), 0
    for _ in range(20):
        heads, count = draw.choice([1, 2, 6]), draw.choice([2, 3, 6, 8])
        settings = [*DATA, f"model.num_attention_heads={heads}", f"model.hidden_size={heads * 512}"]
        settings += [f"model.num_hidden_layers={draw.randint(1, 6)}", f"train.global_batch={draw.randint(1, 13)}"]
        settings += [f"pipeline.schedule={draw.choice(['auto', 'gpipe', 'interleaved', 'zb-v'])}"]
        settings += draw.choice([[], ["objective.mtp_depth=1"], [f"model.function={EXAMPLES}/own_model.py:blocks"]])
        if "function" in settings[-1]:
            settings.append(f"model.hidden_size={heads * 16}")
        machine = gpus(count, draw.choice([None, None, 1, 2]))
        try:
            job = on(machine, *settings)
        except UsageError as refusal:
            assert machine.started, refusal
            assert str(refusal).startswith(f"no layout suits {sum(machine.started)} ranks")
            refused += 1
            continue
        given = [f"parallel.{key}={size}" for key, size in zip(("pipeline", "data", "tensor"), sizes(job), strict=True)]
        ranks = read_job(load_config(NO_FILE, [*settings, *given])).config.parallel.ranks
        assert ranks == sum(machine.started) if machine.started else ranks <= count
        assert not machine.started or not count % job.config.parallel.tensor
    assert 0 < refused < 10


@pytest.mark.parametrize("tuning", [[], ["model.lora_rank=4"], ["model.lora_rank=4", "model.quantize=nf4"]])
def test_the_estimate_is_near_a_measurement(tmp_path, tuning):
    shape = {"hidden_size": 64, "intermediate_size": 192, "head_dim": 16, "tie_word_embeddings": True}
    pretrained("llama", tmp_path, **shape)
    settings = [f"model.name={tmp_path}", *tuning, "precision.dtype=bf16", "pipeline.kernels=torch"]
    job = prepare_job(load_config(NO_FILE, [*DATA, *settings, "data.sequence_length=32", "train.micro_batch=4"]))
    measured = profile_model([job], *build_blocks(job), [4], Repeats(count=1))
    estimated = estimate_job(job, gpus(2), [1])
    assert [(t.weights, t.gradients) for t in estimated.ties] == [(t.weights, t.gradients) for t in measured.ties]

    def total(profile, field):
        return sum(getattr(profile.measurements[0].kinds[kind], field) for kind in profile.kinds)

    for field in ("weights", "gradients", "optimizer_state"):
        assert total(estimated, field) == pytest.approx(total(measured, field), rel=0.01), field
    assert total(estimated, "activation") == pytest.approx(total(measured, "activation"), rel=0.1)


def test_under_torchrun_a_resumed_run_keeps_what_it_would_not_be_given(on_ranks, stageloom):
    on_ranks("train", 2, {"run": ["train.steps=1", "precision.dtype=bf16", "pipeline.schedule=1f1b"]})
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
    shared = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": store.host, "MASTER_PORT": str(port)}
    shared["TORCHELASTIC_USE_AGENT_STORE"] = "True"
    settings = ["train.steps=2", "parallel.pipeline=auto", "pipeline.schedule=1f1b"]
    ranks = [stageloom("train", *settings, RANK=rank, LOCAL_RANK=rank, **shared) for rank in "01"]
    out, _ = [each.succeeds().out for each in ranks]
    assert "bf16, fp32 master weights and gradients (auto: as when the run was saved)" in out
    assert "pipeline 2 x data 1 x tensor 1 (auto: as when the run was saved)" in out
    assert [line.strip() for line in out.splitlines() if " is now " in line] == ["train.steps was 1 and is now 2"]


def test_the_other_axes_stay_as_given_and_are_chosen_where_they_pay(named):
    def chosen(machine, shape, length, *settings):
        return on(machine, *named(shape, length), *settings).config.parallel

    small = LLAMA_8B | {"num_hidden_layers": 2}
    plain = chosen(gpus(4), small, 4096, "train.global_batch=64")
    assert (plain.data, plain.expert, plain.context, plain.sequence) == (4, 1, 1, False)
    assert plain.shard != "weights"
    given = chosen(gpus(4, hosts=1), small, 1024, "parallel.context=2")
    assert (given.context, given.ranks) == (2, 4)
    assert (
        chosen(gpus(2), small, 2**16, "train.global_batch=1", "parallel.tensor=1", "parallel.context=auto").context == 2
    )
    mixture = json.loads((EXAMPLES / "qwen3-30b-a3b.json").read_text()) | {"num_hidden_layers": 2}
    assert chosen(gpus(2), mixture, 4096, "train.global_batch=2", "parallel.data=2", "parallel.expert=auto").expert == 2
    assert chosen(CPU, mixture, 4096, "parallel.expert=2").data == 2


def test_an_axis_that_may_be_refused_or_change_the_results_is_chosen_only_in_order_to_fit(named, tmp_path):
    shape = LLAMA_8B | {"num_hidden_layers": 2, "vocab_size": 512}

    def context(*settings, memory=79, length=2**16):
        settings = [*named(shape, length), "train.global_batch=1", "parallel.pipeline=1", *settings]
        return on(gpus(2, memory=memory), *settings, "parallel.context=auto").config.parallel.context

    assert context() == 2
    assert context("model.dropout=0.1") == context("optimizer.name=torch.optim:SGD", "optimizer.lr=0.1") == 1
    assert context("model.dropout=0.1", memory=22) == 2
    (tmp_path / "short.jsonl").write_text((json.dumps({"prompt": "a" * 3000, "completion": "b"}) + "\n") * 2)
    assert context(f"data.path={tmp_path / 'short.jsonl'}", "objective.kind=sft", "data.packing=false") == 1
