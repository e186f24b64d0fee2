"""Damaged base shapes and stored scalings give a scaling that works, or a refusal."""

import json
from functools import partial

import pytest

from packages.core.tests.fuzzing import fuzz, mutate_json, mutate_text
from packages.mup.tests.mup_samples import Transformer, on_meta, planned
from stageloom.core import UsageError
from stageloom.mup import Depth, Scaling

BUILD = partial(Transformer, tied=True)
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def use(scaling, model):
    scaling.apply(model)
    for optimizer in ("adamw", "sgd", "muon"):
        assert scaling.table(optimizer)
        assert all(0 < group["lr"] < float("inf") for group in scaling.param_groups(model, optimizer, lr=1.0))
    assert Scaling.from_dict(scaling.to_dict()) == scaling


def test_base_shapes(tmp_path):
    model, scaling = planned(partial(on_meta, BUILD))
    scaling.save_base_shapes(path := tmp_path / "a.bsh")
    flow = json.dumps({name: scale.base_shape for name, scale in scaling.parameters.items()}, indent=0).encode()
    read = lambda path: use(Scaling.from_base_shapes(model, path), model)  # noqa: E731
    outcomes = fuzz(read, [path.read_bytes(), flow], path, mutate_text, cases=150)
    assert outcomes["accepted"] and outcomes["refused"]
    path.write_text("a: [" + "1," * 600_000 + "]")
    with pytest.raises(UsageError, match="500,000 keys and values"):
        read(path)


def test_stored_scalings(tmp_path):
    model, scaling = planned(partial(on_meta, BUILD), depth=Depth("blocks", "down", ratio=2))

    def read(path):
        try:
            data = json.loads(path.read_bytes())
        except (ValueError, RecursionError):
            data = None
        use(Scaling.from_dict(data), model)

    outcomes = fuzz(read, [json.dumps(scaling.to_dict()).encode()], tmp_path / "scaling.json", mutate_json)
    assert outcomes["accepted"] and outcomes["refused"]
