import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest

needs_proc = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
ENDLESS = "train.steps=1000000"
ONCE = ["recovery.max_restarts=0"]
# Runs in the head's forward on rank 1, in the middle of the third step.
IN_A_RANK = """
    import os, signal, torch
    from stageloom.core import UsageError
    from stageloom.trainer._model.heads import HeadBlock
    forward = HeadBlock.forward
    def faulty(self, hidden, batch):
        if os.path.exists("run/metrics.jsonl") and len(open("run/metrics.jsonl").readlines()) >= 2:
            {}
        return forward(self, hidden, batch)
    HeadBlock.forward = faulty
"""


def listening_addresses(processes):
    sockets = set()
    for descriptor in (path for pid in processes for path in Path(f"/proc/{pid}/fd").iterdir()):
        with suppress(OSError):
            sockets.add(str(descriptor.readlink()))
    tables = [table for name in ("tcp", "tcp6") if (table := Path("/proc/net", name)).exists()]
    rows = [line.split() for table in tables for line in table.read_text().splitlines()[1:]]
    return [row[1].partition(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets]


def leaves_nothing(run):
    deadline = time.monotonic() + 10
    while run.processes() and time.monotonic() < deadline:
        time.sleep(0.05)
    return not run.processes()


@pytest.mark.parametrize(
    ("overrides", "environment", "message"),
    [
        (["train.step=1"], {}, "Did you mean train.steps"),
        (["run.dir=tiny.yaml/run"], {}, "tiny.yaml is a file"),
        (["pipeline.memory_limit=1KiB"], {}, "KiB"),
        ([], {"STAGELOOM_BACKEND": "abacus"}, "abacus"),
        ([], {"RANK": "0", "WORLD_SIZE": "3", "MASTER_ADDR": "127.0.0.1"}, "torchrun started 3 ranks"),
    ],
)
def test_a_mistake_exits_2_with_one_message_and_touches_nothing(stageloom, tmp_path, overrides, environment, message):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/metrics.jsonl").write_text('{"step": 1}\n')
    run = stageloom("train", *overrides, **environment).wait()
    assert run.status == 2
    assert message in run.err
    assert run.err.startswith("error: ")
    assert run.err.count("error: ") == 1
    assert "Traceback" not in run.err
    assert run.metrics() == [{"step": 1}]


@pytest.mark.parametrize(
    ("fault", "status", "message", "tracebacks"),
    [
        ("raise UsageError('mend ' + 'it')", 2, "mend it", 0),
        ("raise KeyError('plan' + 'ted')", 1, "rank 1 failed: KeyError: 'planted'", 1),
        ("os.kill(os.getpid(), signal.SIGKILL)", 1, "rank 1 was killed by signal 9", 0),
        ("torch.empty(1 << 60, dtype=torch.uint8)", 2, "rank 1 ran out of memory", 0),
    ],
)
def test_a_failure_in_a_rank_is_reported_once(stageloom, forked_ranks, fault, status, message, tracebacks):
    run = stageloom("train", "pipeline.schedule=1f1b", *ONCE[: status == 1], fault=IN_A_RANK.format(fault)).wait()
    assert run.status == status, run.err
    assert run.err.startswith(f"error: {message}")
    assert run.err.count(message) == 1
    assert run.err.count("Traceback") == tracebacks
    assert len(run.metrics()) == 2
    assert leaves_nothing(run)


def test_a_stalled_rank_is_named_at_the_timeout(stageloom, forked_ranks):
    stall = IN_A_RANK.format("__import__('time').sleep(100)")
    run = stageloom("train", "pipeline.schedule=1f1b", "pipeline.timeout=3", *ONCE, fault=stall).wait()
    assert run.status == 1, run.err
    assert "rank 1 has stalled" in run.err


@needs_proc
def test_runs_listen_on_loopback_share_no_port_or_folder_and_stop_on_ctrl_c(stageloom):
    run = stageloom("train", ENDLESS).wait_for_steps(1)
    addresses = listening_addresses(run.processes())
    assert set(addresses) == {"0100007F"}
    assert len(addresses) >= 3

    stageloom("train", "run.dir=other", "train.steps=1").succeeds()
    intruder = stageloom("train").wait()
    assert intruder.status == 2
    assert "another run is writing to it" in intruder.err

    os.killpg(run.process.pid, signal.SIGINT)
    assert (run.wait().status, run.err.strip()) == (130, "Stopped by SIGINT.")
    assert leaves_nothing(run)
    steps = [line["step"] for line in run.metrics()]
    assert steps == list(range(1, len(steps) + 1))


def test_no_rank_connects_while_another_is_still_to_be_forked(stageloom, tmp_path, forked_ranks):
    slow_forks = """
        import os, time
        from stageloom.trainer._launch import ranks
        def note(word):
            with open("order", "a") as file:
                file.write(word)
        os.register_at_fork(before=lambda: (time.sleep(0.3), note("fork ")))
        ranks.init_distributed = lambda **_: (note("join "), time.sleep(0.5), os._exit(1))
    """
    stageloom("check", "parallel.pipeline=2", fault=slow_forks).wait()
    assert (tmp_path / "order").read_text().split() == ["fork", "fork", "join", "join"]
