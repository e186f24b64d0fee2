"""Archives laid out as NeMo lays them out. test_nemo_toolkit.py has one that NeMo itself wrote."""

import gzip
import io
import itertools
import os
import tarfile
import zipfile
from pathlib import Path

import pytest
import torch
from torch import nn

from stageloom.core import UsageError
from stageloom.megatron import NemoModel

CONFIG = """\
hidden_size: 4
target: os.system
shape_file: nemo:0123456789abcdef0123456789abcdef_base.yaml
hiddens:
  enc_output_name: z
  transform:
    - posterior:
        cls_name: cond_gaussian
        hidden_size: ${model.hidden_size}
  loss:
    mim: {cls_name: a_mim, loss_weight: 1e-2}
"""
SHAPES = "0.weight: [2, null]\n0.bias: [2]\n1.weight: [null, 2]\n1.bias: [null]\n"
PREFIX = "enc_dec_model.module.enc_dec_model.hiddens_module.hidden_transforms.0.hiddens_to_mean_logvar"
WEIGHT, BIAS = torch.arange(32.0).view(8, 4) / 32, torch.arange(8.0)


def saved(state):
    torch.save(state, file := io.BytesIO())
    return file.getvalue()


def shard(rank=0, ranks=1):
    weights = {f"{PREFIX}.weight": WEIGHT.chunk(ranks)[rank].bfloat16(), f"{PREFIX}.bias": BIAS.chunk(ranks)[rank]}
    return saved(weights | {f"{PREFIX}._extra_state": io.BytesIO(b"x"), "decoder.weight": torch.ones(3)})


def members(config=CONFIG, weights=None):
    texts = {"model_config.yaml": config, "0123456789abcdef0123456789abcdef_base.yaml": SHAPES}
    files = {name: text.encode() if isinstance(text, str) else text for name, text in texts.items()}
    return files | ({"model_weights.ckpt": shard()} if weights is None else weights)


def pack(folder, files, *special, mode="w", top="./"):
    with tarfile.open(path := folder / "model.nemo", mode) as tar:
        for name, data in files.items():
            member = tarfile.TarInfo(top + name)
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
        for member in special:
            tar.addfile(member)
    return path


def check(path):
    model = NemoModel(path)
    hiddens = torch.randn(3, 2, 4, generator=torch.Generator().manual_seed(0))
    found = model.hiddens().eval().apply_hidden_transforms({"hiddens": hiddens, "hiddens_mask": torch.ones(2, 3)})
    torch.testing.assert_close(found["enc_output"], hiddens @ WEIGHT[:4].T + BIAS[:4])
    assert dict(model.scaling(nn.Sequential(nn.Linear(3, 8), nn.Linear(8, 5))).readouts) == {"1": 0.25}


@pytest.mark.parametrize(
    "weights",
    [
        None,
        {f"mp_rank_{rank:02}/model_weights.ckpt": shard(rank, 4) for rank in (3, 1, 0, 2)},
        {f"tp_rank_0{rank}_pp_rank_000/model_weights.ckpt": shard(rank, 2) for rank in (0, 1)}
        | {f"tp_rank_0{rank}_pp_rank_001/model_weights.ckpt": saved({"other": BIAS}) for rank in (0, 1)},
    ],
    ids=["whole", "tensor", "tensor and pipeline"],
)
@pytest.mark.parametrize("packing", [{}, {"mode": "w:gz", "top": "model/"}])
def test_archives(tmp_path, weights, packing):
    check(pack(tmp_path, members(weights=weights), **packing))
    assert [file.name for file in tmp_path.iterdir()] == ["model.nemo"]


def test_a_folder_its_yaml_and_a_training_config(tmp_path):
    for name, data in members().items():
        (tmp_path / name).write_bytes(data)
    check(tmp_path)
    check(tmp_path / "model_config.yaml")
    (tmp_path / "shapes").mkdir()
    (tmp_path / "shapes/base.bsh").write_text(SHAPES)
    section = CONFIG.replace("nemo:0123456789abcdef0123456789abcdef_base.yaml", "${folder}/base.bsh")
    text = "folder: shapes\nmodel:\n" + "".join(f"  {line}\n" for line in section.splitlines())
    for encoding in ("utf-8-sig", "utf-16"):
        (tmp_path / "train.YML").write_text(text, encoding, newline="\r\n")
        check(tmp_path / "train.YML")
    (tmp_path / "model_weights.ckpt").unlink()
    with pytest.raises(UsageError, match="weights=False"):
        NemoModel(tmp_path).hiddens()
    assert NemoModel(tmp_path).hiddens(weights=False, tokens_loss_weight=0.5).tokens_loss_weight == 0.5


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_nothing_in_an_archive_runs_or_reads_this_machine(tmp_path, monkeypatch):
    trace = tmp_path / "ran"
    monkeypatch.setenv("WIDTH", "4")
    (tmp_path / "outside.bsh").write_text(SHAPES)
    for files, message in [
        (members(weights={"model_weights.ckpt": saved({f"{PREFIX}.bias": MakesFolder(trace)})}), "not a plain"),
        (members(CONFIG + f"x: !!python/object/apply:os.mkdir [{trace}]"), "not plain YAML"),
        (members(CONFIG.replace("hidden_size: 4", "hidden_size: ${oc.decode:${oc.env:WIDTH}}")), "calls a resolver"),
        (members(CONFIG.replace("name: z", "name: ${sign}{oc.env:WIDTH}") + "sign: $"), "calls a resolver"),
        (members(CONFIG.replace("cond_gaussian", "os.mkdir")), "os.mkdir"),
        (members(CONFIG.replace("nemo:", f"{tmp_path}/outside.bsh # ")), "is not in"),
        (members(weights={"model_weights/.metadata": b""}), "distributed checkpoint"),
    ]:
        with pytest.raises(UsageError, match=message):
            check(pack(tmp_path, files))
    lightning = {"state_dict": {f"{PREFIX}.weight": WEIGHT, f"{PREFIX}.bias": BIAS}, "settings": MakesFolder(trace)}
    check(pack(tmp_path, members(weights={"model_weights.ckpt": saved(lightning)})))
    assert not trace.exists()


@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_tensors_are_read_as_torch_saved_them(tmp_path, dtype, protocol):
    flat = torch.cat([torch.ones(5), WEIGHT.T.flatten(), BIAS]).to(dtype)
    weight, bias = flat[5:37].view(4, 8).T, flat[37:]
    for marked, kind in itertools.product((False, True), (nn.Parameter, torch.Tensor.detach)):
        state = nn.Linear(1, 1).state_dict()
        state |= {f"{PREFIX}.weight": kind(weight), f"{PREFIX}.bias": kind(bias)}
        if marked:
            state[f"{PREFIX}.weight"].tensor_model_parallel = True
        torch.save(state, file := io.BytesIO(), pickle_protocol=protocol)
        module = NemoModel(pack(tmp_path, members(weights={"model_weights.ckpt": file.getvalue()}))).hiddens()
        assert [each.tolist() for each in module.parameters()] == [WEIGHT.tolist(), BIAS.tolist()]


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("../outside", tarfile.REGTYPE),
        ("a\\..\\..\\outside", tarfile.REGTYPE),
        ("/outside", tarfile.REGTYPE),
        ("link", tarfile.SYMTYPE),
        ("link", tarfile.LNKTYPE),
        ("pipe", tarfile.FIFOTYPE),
    ],
)
def test_members_that_reach_outside(tmp_path, name, kind):
    member = tarfile.TarInfo(name)
    member.type, member.linkname = kind, "../outside"
    with pytest.raises(UsageError, match=r"outside its own folder|a link or a special file"):
        NemoModel(pack(tmp_path, members(), member))


def _claiming(size, kind=tarfile.REGTYPE):
    member = tarfile.TarInfo("model_weights.ckpt")
    member.size, member.type = size, kind
    return gzip.compress(member.tobuf(tarfile.GNU_FORMAT) + bytes(2048))


def _deflated():
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as records:
        records.writestr("archive/data.pkl", bytes(1 << 20))
    return file.getvalue()


def _one_bit_changed(path):
    data = bytearray(gzip.compress(path.read_bytes(), 0))
    data[data.index(BIAS.numpy().tobytes()) + 7] ^= 1
    return data


def _with_attributes():
    shared = tarfile.TarInfo.create_pax_global_header({f"key{n}": "" for n in range(100)})
    return shared + tarfile.TarInfo("model_config.yaml").tobuf() + bytes(1024)


def test_sizes(tmp_path):
    with pytest.raises(UsageError, match="max_bytes"):
        NemoModel(pack(tmp_path, members()), max_bytes=1000)
    for data, message in [
        (_claiming(1 << 40), "max_bytes"),
        (_claiming(1 << 30), "cut short"),
        (_claiming(1 << 30, tarfile.XHDTYPE), "longer than 4 MiB"),
        (pack(tmp_path, members()).read_bytes()[:3000], "cut short|damaged"),
        (_one_bit_changed(pack(tmp_path, members())), "damaged"),
        (_with_attributes(), "64 attributes"),
        (b"not an archive", "not a .nemo archive"),
    ]:
        Path(path := tmp_path / "other.nemo").write_bytes(data)
        with pytest.raises(UsageError, match=message):
            NemoModel(path)
    aliases = "a0: &a0 [1, 1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(28))
    stretched = {f"{PREFIX}.weight": torch.zeros(1).expand(1 << 20, 1 << 20)}
    for files, message in [
        (members(CONFIG + "#" * (5 << 20)), "the limit is"),
        (members(CONFIG + aliases), "100,000"),
        (members(CONFIG + "x: &x [*x]"), "100,000"),
        (members(CONFIG + f"x: &x {'a' * 500_000}\ny: [{'*x,' * 500}]"), "100,000"),
        (members(CONFIG + "x: 1" + ":1" * 500_000), "too long"),
        (members(CONFIG + "x: 0x" + "f" * 5000), "too long"),
        (members(weights={"model_weights.ckpt": saved({f"{PREFIX}.bias": torch.zeros(1).expand(8)})}), "more values"),
        (members(CONFIG + "x: " + "[" * 40 + "]" * 40), "32 deep"),
        (members(CONFIG.replace("hidden_size: 4", "hidden_size: 1000000")), "max_bytes"),
        (members(weights={"model_weights.ckpt": _deflated()}), "unpacks to far more"),
        (members(weights={"model_weights.ckpt": saved(stretched)}), "does not fit"),
    ]:
        with pytest.raises(UsageError, match=message):
            check(pack(tmp_path, files))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (members(weights={f"mp_rank_0{r}/model_weights.ckpt": shard(r, 4) for r in (0, 1)}), "shard is missing"),
        (members(weights={f"mp_rank_0{r}/model_weights.ckpt": shard(r // 2, 2) for r in (0, 2)}), "shard is missing"),
        (members(weights={"model_weights.ckpt": saved({"other": BIAS})}), "lacks the weight"),
        (members(weights={"model_weights.ckpt": saved({PREFIX.replace(".0.", ".1."): BIAS})}), "builds nothing"),
        (members(weights={"model_weights.ckpt": shard()[:500]}), "damaged"),
        (members(weights={f"tp_rank_00_pp_rank_00{r}/model_weights.ckpt": shard(r, 2) for r in (0, 1)}), "differ"),
        (members(weights={"model_weights.ckpt": saved({f"{PREFIX}.bias": BIAS.char()})}), "int8"),
        (members(weights={"model_weights.ckpt": shard().replace(BIAS.numpy().tobytes(), bytes(32))}), "damaged"),
        (members(CONFIG + "x: !!bool maybe"), "not plain YAML"),
        (members("hidden_size: 4"), "has no hiddens"),
        (members("hiddens: ${hiddens}"), "cannot be resolved"),
        ({"readme.txt": b""}, "no model_config.yaml"),
    ],
)
def test_what_is_missing_is_named(tmp_path, files, message):
    with pytest.raises(UsageError, match=message):
        check(pack(tmp_path, files))
