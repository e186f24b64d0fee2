"""Damaged policies and stored states are read or refused, and a refusal changes nothing."""

import copy
import random
from collections import Counter
from os import environ

import torch
from torch import nn

from packages.core.tests.fuzzing import fuzz, mutate_text, mutate_value
from stageloom.core import UsageError
from stageloom.precision import LossScaler, MasterWeights, Policy

POLICY = Policy("fp16", reduce_dtype="fp32", keep_fp32=["ae", "*.norm"], overrides={"head": {"dtype": "bf16"}})
TENSORS = (
    torch.ones(3),
    torch.ones(2, 2).long(),
    torch.ones(2, 2).to_sparse(),
    torch.ones(2, 2, device="meta"),
    torch.ones(2, 2).cfloat(),
    torch.ones(2, 2).double(),
)


def test_policies(tmp_path):
    def read(path):
        policy = Policy.from_yaml(path)
        assert Policy.from_dict(policy.to_dict()) == policy

    outcomes = fuzz(read, [POLICY.to_yaml().encode()], tmp_path / "policy.yaml", mutate_text, cases=150)
    assert outcomes["accepted"] and outcomes["refused"]


def plain(value):
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return value.tolist() if isinstance(value, torch.Tensor) else value


def load_damaged(target, state, damage):
    """Yields after each state that was accepted."""
    outcomes = Counter()
    for case in range(int(environ.get("FUZZ_CASES", 300))):
        target.load_state_dict(copy.deepcopy(state))
        try:
            target.load_state_dict(damage(copy.deepcopy(state), random.Random(case)))
        except UsageError:
            outcomes["refused"] += 1
            assert plain(target.state_dict()) == plain(state)
        else:
            outcomes["accepted"] += 1
            yield
    assert outcomes["accepted"] and outcomes["refused"]


def test_the_loss_scalers_state():
    scaler = LossScaler(growth_interval=1)
    for _ in load_damaged(scaler, scaler.state_dict(), mutate_value):
        assert scaler.step()
        assert 0 < scaler.scale <= 2**64


def test_the_master_weights_state():
    parameters = [nn.Parameter(torch.ones(2, 2, dtype=dtype)) for dtype in (torch.bfloat16, torch.float, torch.half)]
    optimizer = MasterWeights(torch.optim.AdamW(parameters))
    sum(parameter.sum() for parameter in parameters).backward()
    optimizer.step()
    state = copy.deepcopy(optimizer.state_dict())
    damaged_torchs = []

    def damage(state, generator):
        damaged_torchs.clear()
        if generator.random() < 0.2:
            state["master_weights"]["values"][generator.randrange(4)] = generator.choice(TENSORS)
            return state
        if generator.random() < 0.5:
            return state | {"master_weights": mutate_value(state["master_weights"], generator)}
        damaged_torchs.append(True)
        return mutate_value(state, generator)

    for _ in load_damaged(optimizer, state, damage):
        assert all(torch.equal(parameter, master.to(parameter.dtype)) for parameter, master in optimizer.pairs())
        if not damaged_torchs:  # torch finds most damage to its own part only in the next step
            optimizer.step()
