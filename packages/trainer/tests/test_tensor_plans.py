"""A user's wrong `parallel.tensor_plan` is one error before the first update."""

from pathlib import Path

import pytest

OWN = [f"model.function={Path(__file__).parent / 'matrix' / 'own.py'}:blocks", "parallel.pipeline=1"]


@pytest.mark.parametrize(
    ("plan", "says"),
    [
        ("*.up:column,*.down:row,*.norm:between", "the gradient of 1.norm."),
        ("*.up:column", "block 1 (Layer) fails when tensor_plan splits the model"),
    ],
)
def test_a_wrong_plan_exits_2_without_a_restart(stageloom, plan, says):
    run = stageloom("train", *OWN, "parallel.tensor=2", f"parallel.tensor_plan={plan}").wait()
    assert run.status == 2, run.err
    assert run.err.count(says) == 1, run.err
    assert "Traceback" not in run.err
    assert "restart" not in (run.out + run.err).lower()
    assert not run.metrics()
