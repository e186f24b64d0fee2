"""With no memory setting, a run is planned for what its device has free."""

import importlib
import json
import os
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pytest

from stageloom.core._internal import cgroups
from stageloom.profiler import Layout, estimate_profile, price, read_plan, write_plan
from stageloom.schedules import DoesNotFit
from stageloom.schedules._internal import as_full, usable_memory
from stageloom.trainer._train.configs.load import load_config
from stageloom.trainer._train.pipeline.predict import predict
from stageloom.trainer._train.trainer import prepare_job

#: With one microbatch a step no order holds less than another, so only recomputation can save memory.
DEEP = ["model.num_hidden_layers=16", "model.hidden_size=32", "data.sequence_length=64", "train.steps=2"]
DEEP += ["pipeline.schedule=auto", "evaluation.tokens=0"]
UNPLANNED = ["pipeline.recompute=none", "pipeline.memory_limit=none", "run.dir=unplanned"]
UNPLANNED += ["recovery.max_restarts=0", "recovery.keep_last_step=false"]
SIMULATED = importlib.import_module("integration-tests.simulated_npu.machine")


def _rows(count):
    return [f"train.global_batch={count}", f"train.micro_batch={count}"]


def _check_recomputed(run, folder, capacity):
    plan, summary = read_plan(folder / "prediction.json"), json.loads((folder / "summary.json").read_text())
    plain = replace(plan.layout, schedule="1f1b", split=None, recompute="none")
    assert max(price(plan.profile, plain, global_batch=plan.global_batch).peak_bytes) > plan.memory_limit
    assert plan.recomputed + plan.freed > 0.2
    assert max(summary["measured_peak_bytes"]) < capacity
    assert [line["step"] for line in run.metrics()] == [1, 2]
    assert "restart" not in (run.out + run.err).lower()


@pytest.fixture
def cgroup():
    """A child of this process's own memory cgroup."""
    own = next((group for group in cgroups("memory") if (group / "memory.stat").exists()), Path("/absent"))
    group = own / f"stageloom-test-{os.getpid()}"
    try:
        group.mkdir()
    except OSError as error:
        pytest.skip(f"a cgroup cannot be made here: {error.strerror}")
    try:
        if not any((group / name).exists() for name in ("memory.max", "memory.limit_in_bytes")):
            pytest.skip("a child cgroup gets no memory controller here")
        yield group
    finally:
        deadline = time.monotonic() + 30
        while (group / "cgroup.procs").read_text() and time.monotonic() < deadline:
            time.sleep(0.1)
        group.rmdir()


def test_a_model_that_needs_recomputation_trains_under_a_cgroup(cgroup, stageloom, forked_ranks, tmp_path):
    limit, version_2 = 700 * 2**20, (cgroup / "memory.max").exists()
    (cgroup / ("memory.max" if version_2 else "memory.limit_in_bytes")).write_text(str(limit))
    with suppress(OSError):
        (cgroup / ("memory.swap.max" if version_2 else "memory.swappiness")).write_text("0")
    join = f"import os, pathlib; pathlib.Path({str(cgroup / 'cgroup.procs')!r}).write_text(str(os.getpid()))"

    def kills():
        words = (cgroup / ("memory.events" if version_2 else "memory.oom_control")).read_text().split()
        return int(words[words.index("oom_kill") + 1])

    job = [*DEEP, *_rows(272), "recovery.memory_dir=null"]
    _check_recomputed(stageloom("train", *job, fault=join).succeeds(), tmp_path / "run", limit / 2)
    assert not kills()
    assert stageloom("train", *job, *UNPLANNED, fault=join).wait().status
    assert kills()


def test_a_model_that_needs_recomputation_trains_on_a_small_device(stageloom, tmp_path):
    memory = 24 * 2**20
    machine = SIMULATED.Machine(tmp_path, 2, memory)
    there = {"fault": machine.LOAD, **machine.variables}
    run = stageloom("train", *DEEP, *_rows(16), "precision.dtype=fp32", **there)
    _check_recomputed(run.succeeds(), tmp_path / "run", memory)


MODEL = {"model_type": "llama", "num_hidden_layers": 8, "hidden_size": 256, "num_attention_heads": 4, "vocab_size": 256}
LAYOUT = Layout(pipeline=2, micro_batch=8)


@pytest.fixture(scope="module")
def profile():
    return estimate_profile(MODEL, "a100", 1024, micro_batches=[8])


@pytest.fixture
def predicted(config_file, profile, monkeypatch):
    """The trainer's plan on devices that have this share of 1f1b's peak free."""
    monkeypatch.setenv("STAGELOOM_BACKEND", "cpu")
    peak = max(price(profile, replace(LAYOUT, schedule="1f1b"), global_batch=32).peak_bytes)
    sizes = ["model.num_hidden_layers=8", "train.global_batch=32", "train.micro_batch=8"]

    def run(share, *settings, **options):
        job = prepare_job(load_config(config_file, [*sizes, *settings]))
        return predict(job, replace(profile, device_memory=int(share * peak)), LAYOUT, **options)

    run.peak = peak
    return run


@pytest.mark.parametrize("schedule", ["auto", "1f1b", "gpipe"])
def test_the_plan_is_the_same_wherever_memory_is_plentiful_and_recomputes_where_it_is_not(predicted, schedule):
    named = f"pipeline.schedule={schedule}"
    unlimited = predicted(0.1, named, "pipeline.memory_limit=none")
    assert predicted(9, named).schedule == predicted(91, named).schedule == unlimited.schedule
    for asked in ("null", "1000GiB"):
        tight = predicted(0.5, named, f"pipeline.memory_limit={asked}")
        assert max(tight.peak_bytes) <= tight.memory_limit == usable_memory(int(0.5 * predicted.peak))
        assert tight.recomputed or tight.freed
    with pytest.raises(DoesNotFit, match="that a rank has free"):
        predicted(0.05, named)


def test_what_the_user_fixed_is_kept_and_refused_only_if_it_cannot_run(predicted):
    fixed = ["pipeline.schedule=1f1b", "pipeline.recompute=none"]
    # It fits only in the reserve.
    plan = predicted(0.8, *fixed)
    assert not plan.recomputed
    assert usable_memory(plan.profile.device_memory) < max(plan.peak_bytes) <= plan.profile.device_memory
    with pytest.raises(DoesNotFit, match="that a rank has free"):
        predicted(0.5, *fixed)
    with pytest.raises(DoesNotFit, match="Raise the limit"):
        predicted(9, fixed[0], f"pipeline.memory_limit={predicted.peak // 3}")
    bubble = ["pipeline.schedule=gpipe", "pipeline.recompute=bubble"]
    assert predicted(9, *bubble).recomputed == predicted(9, *bubble, "pipeline.memory_limit=none").recomputed > 0


def test_each_rank_is_planned_for_its_own_memory(predicted, profile, config_file):
    sizes = 4 * predicted.peak, predicted.peak // 3
    job = prepare_job(
        load_config(config_file, ["train.global_batch=32", "train.micro_batch=8", "pipeline.schedule=auto"])
    )
    unequal = replace(profile, device_memory=sizes[1], memories=sizes)
    plan = predict(job, unequal, LAYOUT)
    assert plan.memory_limit == tuple(map(usable_memory, sizes))
    assert plan.peak_bytes[0] > sizes[1] > plan.peak_bytes[1]
    # After running out, the rank that was fullest gives way, though the other holds more.
    leaner = predict(job, unequal, LAYOUT, below=as_full(plan.peak_bytes, plan.memory_limit))
    assert leaner.peak_bytes[1] < plan.peak_bytes[1]


def test_each_plan_after_running_out_is_leaner_until_none_is(predicted):
    peaks = [predicted.peak * 2 // 3]
    with suppress(DoesNotFit):
        while len(peaks) < 20:
            peaks.append(max(predicted(9, "pipeline.schedule=1f1b", below=peaks[-1]).peak_bytes))
    assert 2 < len(peaks) < 20
    assert peaks == sorted(set(peaks), reverse=True)
    assert peaks[1] <= 0.8 * peaks[0]


def test_a_saved_plan_that_was_too_hopeful_is_made_to_fit(predicted, profile, tmp_path):
    saved = price(profile, replace(LAYOUT, schedule="1f1b", split=(1, 9)), global_batch=32, memory_limit="60GiB")
    write_plan(tmp_path / "plan.json", saved)
    run = f"pipeline.plan={tmp_path / 'plan.json'}"
    assert predicted(9, run).schedule == saved.schedule
    recomputed = predicted(0.7, run)
    assert recomputed.recomputed or recomputed.freed
    assert recomputed.schedule.stages == saved.schedule.stages
    least = max(price(profile, replace(saved.layout, recompute="full"), global_batch=32).peak_bytes)
    moved = predicted(9, run, f"pipeline.memory_limit={least - 1}")
    assert max(moved.peak_bytes) < least
