"""Every two levels of every two features, run together or refused. benchmarks/feature_matrix.py has more levels."""

import pytest

from packages.trainer.tests.forked import start_server
from packages.trainer.tests.matrix import runs
from packages.trainer.tests.matrix.covering import cover, every_pair, pairs_in
from packages.trainer.tests.matrix.features import ALL, QUICK, refusals

PARTS = 2


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STAGELOOM_BACKEND", "cpu")
        start_server()
        runs.prepare(path := tmp_path_factory.mktemp("matrix"))
        yield path


@pytest.fixture(scope="module")
def array():
    return cover(QUICK, seed=12)


def test_every_pair_is_run_or_else_refused_with_its_reason(folder, array):
    rows, refused = array
    ran = set().union(*map(pairs_in, rows))
    assert QUICK.keys() == ALL.keys()
    assert ran.union(*map(pairs_in, refused)) == set(every_pair(QUICK))
    assert len(ran) + len(refused) == len(every_pair(QUICK))
    for row, message in zip(refused, runs.refusals_of(folder, refused), strict=True):
        assert any(reason in (message or "") for reason in refusals(row)), (row, message)


@pytest.mark.timeout(400)
@pytest.mark.parametrize("part", [0, *(pytest.param(part, marks=pytest.mark.slow) for part in range(1, PARTS))])
def test_each_row_agrees_with_the_unsplit_model_one_process_and_transformers(folder, array, part):
    rows = {f"row{number}": row for number, row in enumerate(array[0]) if number % PARTS == part}
    results = runs.run(folder, rows)
    assert [(rows[name], problems) for name, (problems, _) in results.items() if problems] == []
