"""A damaged or crafted archive gives a model that runs, or a refusal, under a cap on time and memory."""

import gzip
import io
import pickle
import pickletools
import tarfile
import zipfile
from contextlib import suppress

import pytest
import torch
import yaml
from torch import nn

from packages.core.tests.fuzzing import fuzz, mutate_bytes, mutate_text, mutate_value, odd_value
from stageloom.core import UsageError
from stageloom.megatron import NemoModel

from .test_nemo import CONFIG, members, pack, shard

SHARDS = {f"mp_rank_0{rank}/model_weights.ckpt": shard(rank, 2) for rank in (0, 1)}
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")


def read(path):
    model = NemoModel(path, max_bytes="64MiB")
    module = model.hiddens()
    with suppress(UsageError):  # The config may now be for another width.
        module(torch.ones(3, 2, 4))
    model.scaling(nn.Sequential(nn.Linear(3, 8), nn.Linear(8, 5)))


def with_record(checkpoint, ending, change):
    """With the right checksums, so that the damage gets past zipfile."""
    with zipfile.ZipFile(io.BytesIO(checkpoint)) as old, zipfile.ZipFile(file := io.BytesIO(), "w") as new:
        for name in old.namelist():
            new.writestr(name, change(old.read(name)) if name.endswith(ending) else old.read(name))
    return file.getvalue()


def mutate_pickle(data, random):
    starts = [start for _, _, start in pickletools.genops(data)]
    operations = [data[a:b] for a, b in zip(starts, [*starts[1:], None], strict=True)]
    other = pickletools.optimize(pickle.dumps(odd_value(random), 2))[2:-1]
    at = random.randrange(len(operations))
    operations[at] = random.choice((other, other, other, b"", random.choice(operations), operations[at] * 2))
    return b"".join(operations) if random.random() < 0.85 else mutate_bytes(data, random)


def mutate_weights(files, random):
    name, roll = random.choice([name for name in files if name.endswith(".ckpt")]), random.random()
    data = files.pop(name)
    if roll < 0.6:
        files[name] = with_record(data, "data.pkl", lambda old: mutate_pickle(old, random))
    elif roll < 0.7:
        files[name] = with_record(data, random.choice("012r"), lambda old: mutate_bytes(old, random))
    elif roll < 0.9:  # zip's directory is at the end
        at = random.choice((0, len(data) - random.randrange(600)))
        files[name] = data[:at] + mutate_bytes(data[at:], random)
    else:
        files[mutate_text(name.encode(), random).decode(errors="replace")] = data


def mutate_config(files, random):
    name = random.choice([name for name in files if name.endswith(".yaml")] + ["model_config.yaml"] * 3)
    if random.random() < 0.5:
        files[name] = mutate_text(files[name], random)
    else:
        files[name] = yaml.safe_dump(mutate_value(yaml.safe_load(files[name]), random)).encode()


def mutate_header(data, random):
    at = random.choice([at for at in range(0, len(data), 512) if data[at + 257 : at + 262] == b"ustar"] or [0])
    start, size = random.choice(((0, 100), (100, 8), (136, 12), (124, 12), (156, 1), (345, 20), (512, 40)))
    new = random.choice(
        (b"%o" % random.getrandbits(random.choice((8, 33))), b"\x80\1", b"\xff" * 12, *map(bytes, zip(b"xgLKS15")))
    )
    data = bytearray(data)
    data[at + start : at + start + size] = new.ljust(size, b"\0")[:size]
    data[at + 148 : at + 156] = b" " * 8
    data[at + 148 : at + 156] = b"%06o\0 " % sum(data[at : at + 512])
    return bytes(data)


@pytest.mark.parametrize(("part", "cases"), [("tar", 60), ("config", 60), ("weights", 60)])
def test_archives(tmp_path, part, cases):
    samples = [pack(tmp_path, members(weights=weights)).read_bytes() for weights in (None, SHARDS)]

    def mutate(data, random):
        if part == "tar":
            data = mutate_header(data, random) if random.random() < 0.7 else mutate_bytes(data, random)
            packed = gzip.compress(data, mtime=0)
            return random.choice((data, data, packed, mutate_bytes(packed, random)))
        # An earlier mutation may have left nothing that the next can parse.
        with suppress(Exception), tarfile.open(fileobj=io.BytesIO(data)) as tar:
            files = {member.name.removeprefix("./"): tar.extractfile(member).read() for member in tar}
            (mutate_config if part == "config" else mutate_weights)(files, random)
            data = pack(tmp_path, files).read_bytes()
        return data

    outcomes = fuzz(read, samples, tmp_path / "fuzzed.nemo", mutate, cases=cases)
    assert outcomes["accepted"] and outcomes["refused"] > outcomes.total() / 4


def crafted(pickled):
    return members(weights={"model_weights.ckpt": with_record(shard(), "data.pkl", lambda _: b"\x80\2" + pickled)})


LARGE = b"\x8a\6" + (1 << 36).to_bytes(6, "little")
LAYERS = "perceiver\n        num_layers: 256\n        num_self_attention_per_cross_attention: 64"
CRAFTED = {
    "a bytearray": crafted(b"cbuiltins\nbytearray\n" + LARGE + b"\x85R."),
    "a tensor": crafted(b"ctorch\nTensor\n" + LARGE + b"\x85R."),
    "a memo": crafted(b"}r\xff\xff\xff\x7f."),
    "a text": crafted(b"\x8d" + LARGE[2:] + b"\0\0."),
    "a key that doubles": crafted(b"})" + b"q\0h\0\x86" * 200 + b"Ns."),
    "a deep key": crafted(b"})" + b"\x85" * 100_000 + b"Ns."),
    "many lists": crafted(b"(" * 1_100_000 + b"."),
    "many layers": members(CONFIG.replace("cond_gaussian", LAYERS)),
}


@pytest.mark.parametrize("name", CRAFTED)
def test_small_archives_that_ask_for_much(tmp_path, name, monkeypatch):
    monkeypatch.delenv("FUZZ_CASES", raising=False)
    good, bad = (pack(tmp_path, files).read_bytes() for files in (members(), CRAFTED[name]))
    assert fuzz(read, [good], tmp_path / "crafted.nemo", lambda *_: bad, cases=1, memory=256 << 20) == {"refused": 1}
