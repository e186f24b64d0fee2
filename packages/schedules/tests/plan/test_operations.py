import json
import pickle
from dataclasses import fields

import pytest

from stageloom.core import UsageError
from stageloom.schedules import BlockCost, Op
from stageloom.schedules._internal import TRAITS, OpKind


@pytest.mark.parametrize("kind", OpKind)
def test_each_kind_has_a_row_that_names_real_costs(kind):
    traits = TRAITS[kind]
    named = {*traits.times, traits.transient, traits.frees, traits.keeps} - {None}
    assert named <= {field.name for field in fields(BlockCost)}


def test_a_letter_becomes_its_kind_and_still_reads_as_the_letter():
    op = Op(2, "W", 5)
    for same in (op, Op.parse("2w5"), Op(2, "I", 5)._replace(kind="W"), pickle.loads(pickle.dumps(op))):
        assert same.kind is OpKind.BACKWARD_WEIGHT
    assert op == (2, "W", 5)
    assert hash(op) == hash((2, "W", 5))
    assert (str(op), repr(op), json.dumps(op)) == ("2W5", "Op(stage=2, kind='W', microbatch=5)", '[2, "W", 5]')


@pytest.mark.parametrize("kind", ["X", "", "IB", None, ["F"]])
def test_an_unknown_kind_is_refused(kind):
    with pytest.raises(UsageError, match="The kinds are F, R, I, W and B"):
        Op(0, kind, 0)
    with pytest.raises(UsageError, match="not a kind of operation"):
        Op(0, "F", 0)._replace(kind=kind)
