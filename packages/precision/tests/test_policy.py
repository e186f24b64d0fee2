import copy
import dataclasses
import pickle

import pytest
import torch
from torch import nn

from stageloom.core import UsageError
from stageloom.precision import Policy

YAML = """\
dtype: bf16
reduce_dtype: fp32
keep_fp32: [ae, 1.10, "*.norm"]
overrides:
  head: fp16
  Linear: {dtype: bf16, param_dtype: fp32}
"""
EXPECTED = Policy(
    torch.bfloat16,
    reduce_dtype=torch.float32,
    keep_fp32=("ae", "1.10", "*.norm"),
    overrides={"head": "half", "Linear": Policy("bf16", param_dtype="fp32")},
)


@pytest.mark.parametrize(
    ("dtype", "spellings"),
    [
        (torch.bfloat16, ["bf16", "bfloat16", "torch.bfloat16", " BF16 ", "BFloat16", torch.bfloat16]),
        (torch.float16, ["fp16", "float16", "half", "torch.half", "FP-16"]),
        (torch.float32, ["fp32", "float32", "torch.float32", "float"]),
    ],
)
def test_dtypes_as_users_spell_them(dtype, spellings):
    assert {Policy(dtype=spelling).dtype for spelling in spellings} == {dtype}


def test_a_policy_is_a_frozen_value():
    assert len({EXPECTED, copy.deepcopy(EXPECTED), pickle.loads(pickle.dumps(EXPECTED))}) == 1
    assert eval(repr(EXPECTED)) == EXPECTED
    assert dataclasses.replace(EXPECTED, output_dtype="bf16").output_dtype is torch.bfloat16
    assert Policy(keep_fp32="ae") == Policy(keep_fp32=["ae"]) != Policy()
    with pytest.raises(dataclasses.FrozenInstanceError):
        EXPECTED.dtype = torch.float16


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"dtype": "fp8"}, "dtype must be fp32, bf16"),
        ({"dtype": torch.int8}, "dtype must be"),
        ({"dtype": None}, "dtype must be"),
        ({"keep_fp32": [nn.Linear(1, 1)]}, "not a Linear itself"),
        ({"keep_fp32": [""]}, "keep_fp32 takes module paths"),
        ({"overrides": ["ae"]}, "overrides maps patterns to dtypes"),
        ({"overrides": {"ae": "int8"}}, "the override for 'ae' must be"),
        ({"overrides": {"ae": Policy(keep_fp32="x")}}, "has no key 'keep_fp32'"),
        ({"overrides": {"ae": {"param_dtype": "fp32"}}}, "needs a dtype"),
        ({"dtype": "fp16", "reduce_dtype": "bf16"}, "cannot hold the gradients"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(UsageError, match=message):
        Policy(**arguments)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("text", [YAML, YAML.replace("\n", "\r\n"), "precision:\n  " + YAML.replace("\n", "\n  ")])
def test_yaml_as_it_is_saved(tmp_path, text, encoding):
    (tmp_path / "policy.yaml").write_bytes(text.encode(encoding))
    assert Policy.from_yaml(tmp_path / "policy.yaml") == EXPECTED


def test_round_trips(tmp_path):
    (tmp_path / "policy.yaml").write_text(EXPECTED.to_yaml())
    assert Policy.from_yaml(tmp_path / "policy.yaml") == Policy.from_dict(EXPECTED.to_dict()) == EXPECTED
    assert Policy("bf16", keep_fp32=nn.LayerNorm).to_dict() == {
        "version": 1,
        "dtype": "bf16",
        "keep_fp32": ["LayerNorm"],
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("dtyp: bf16", "Did you mean dtype"),
        ("dtype: bf16\ndtype: fp16", "dtype is set a second time on line 2"),
        ("version: 2", "version '2'"),
        ("", "is not a policy"),
        ("keep_fp32: [*.norm]", "not valid YAML"),
        ("dtype: !!python/object/apply:os.getpid []", "not tagged objects"),
        ("a: " + "[" * 5000, "32 deep"),
        ("a: &a [*a]", "32 deep"),
        ("a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(9)), "hold 20,000"),
        ("#" * 300_000, "longer than the limit"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_files(tmp_path, text, message):
    (tmp_path / "policy.yaml").write_text(text)
    with pytest.raises(UsageError, match=message):
        Policy.from_yaml(tmp_path / "policy.yaml")
