"""A user's model, data, objective, optimizer and callbacks, in every layout and through a resume."""

import json
from collections import UserDict
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from packages.trainer.tests import own_parts
from packages.trainer.tests.forked import read_metrics
from stageloom.core import UsageError, collect_auxiliary
from stageloom.trainer import Callback, Objective, Trainer, load_config
from stageloom.trainer._data.datasets import DatasetSplit
from stageloom.trainer._export.writers import ExportOptions
from stageloom.trainer._optimizer.build import class_name
from stageloom.trainer._optimizer.config import OptimizerConfig
from stageloom.trainer._train.job import read_job
from stageloom.trainer._train.loop import train_rank
from stageloom.trainer._train.pipeline.measure import _optimizer
from stageloom.trainer._train.trainer import prepare_job
from stageloom.trainer._workflows.export import export

PARTS = own_parts.__name__
OWN = [
    *("data.path=", f"data.function={PARTS}:Points", f"data.held_out_function={PARTS}:few_points"),
    *(f"model.function={PARTS}:network", f"objective.kind={PARTS}:Regression", "pipeline.schedule=1f1b"),
]
ODD = [f"optimizer.name={PARTS}:Odd", "optimizer.lr=0.5"]
TENSOR = ["parallel.pipeline=1", "parallel.tensor=2", "parallel.tensor_plan=*.up:column,*.down:row"]
SHARDED = ["parallel.pipeline=1", "parallel.data=2", "parallel.shard=optimizer"]


def stop(at):
    return f"train.callbacks.stop={{class: '{PARTS}:Stop', at: {at}}}"


def figures(metrics, keys=("loss", "grad_norm", "total", "size")):
    return [line[key] for line in metrics for key in keys]


def test_they_resume_in_any_layout_with_all_their_state(on_ranks, tmp_path):
    def stopped_and_resumed(name, first, then):
        return {
            f"{name} whole": [*OWN, *first, stop(0)],
            f"{name} stopped": [*OWN, *first, f"run.dir={name}", stop(3)],
            name: [*OWN, *first, *then, f"run.dir={name}", stop(0)],
        }

    cases = stopped_and_resumed("same", [*ODD, "optimizer.args.rows=true", f"objective.kind={PARTS}:Annealed"], [])
    cases |= stopped_and_resumed("sharded", ODD, SHARDED)
    cases |= stopped_and_resumed("tensor", ["optimizer.name=torch.optim:SGD", "optimizer.args.momentum=0.9"], TENSOR)
    cases["refused data"] = [*OWN, *SHARDED, f"data.function={PARTS}:points_by_rank"]
    cases["refused class"] = [*OWN, "run.dir=sharded", "train.steps=9"]
    cases["refused rows"] = [*OWN, *ODD, "optimizer.args.rows=true", *TENSOR]
    runs = on_ranks("train", 2, cases)

    assert "the ranks have different Datasets" in runs["refused data"].refusal
    assert [line["step"] for line in runs["same stopped"].metrics if "held_out_loss" in line] == [2, 3]
    assert runs["same stopped"].value.summary["steps"] == 3
    assert figures(runs["same"].metrics) == figures(runs["same whole"].metrics)
    for name in ("sharded", "tensor"):
        assert figures(runs[name].metrics) == pytest.approx(figures(runs[f"{name} whole"].metrics), rel=1e-5)
    assert "could not be resumed" in runs["refused rows"].refusal
    assert "another optimizer: it was Odd and is now AdamW" in runs["refused class"].refusal
    export(tmp_path / "tensor", tmp_path / "out", ExportOptions())
    model = nn.ModuleList(own_parts.network())
    model.add_module("objective", nn.ModuleList([nn.LayerNorm(8)]))
    model.load_state_dict(load_file(tmp_path / "out/model.safetensors"))


def test_check_compares_them_with_the_unsplit_model(on_ranks):
    logits = [f"objective.kind={PARTS}:Entropy", "pipeline.schedule=1f1b"]
    cases = {"own": OWN, "tensor": [*OWN, *TENSOR], "logits": [*logits, "parallel.pipeline=1", "parallel.tensor=2"]}
    for name, run in on_ranks("check", 2, cases).items():
        assert run.value, (name, run.out)


def test_an_objective_on_the_logits_trains_as_the_built_in_one(on_ranks, tmp_path):
    own = [f"objective.kind={PARTS}:Entropy", "sample.tokens=3"]
    cases = {"built in": ["sample.tokens=3"], "own": own, "refused": [f"objective.kind={PARTS}:Learning"]}
    runs = on_ranks("train", 1, {"deeper": [f"objective.kind={PARTS}:Deeper", "train.steps=1"], **cases})
    with pytest.raises(UsageError, match="its export would compute something else"):
        export(tmp_path / "deeper", tmp_path / "out", ExportOptions())
    expected, found = (figures(runs[name].metrics[-1:], ("loss", "held_out_loss")) for name in ("built in", "own"))
    assert found == pytest.approx(expected, rel=1e-5)
    assert runs["own"].out.rpartition("writes:")[2] == runs["built in"].out.rpartition("writes:")[2]
    assert "Learning.temperature gets a gradient" in runs["refused"].refusal


def test_fit_trains_the_given_modules_as_a_plain_loop_would(tmp_path, monkeypatch):
    monkeypatch.setenv("STAGELOOM_BACKEND", "cpu")

    class Plain(own_parts.Regression):  # Only by value can a rank get this class.
        extra_blocks, add_blocks = 0, Objective.add_blocks

    torch.manual_seed(0)
    model, callback = nn.Sequential(*own_parts.network()), own_parts.Stop(at=4)
    plain = nn.Sequential(*own_parts.network())
    plain.load_state_dict(model.state_dict())
    examples = [own_parts.Points()[index] for index in range(6)]
    settings = [
        f"run.dir={tmp_path}",
        f"recovery.memory_dir={tmp_path}",
        "parallel.pipeline=2",
        "pipeline.kernels=torch",
    ]
    settings += ["train.global_batch=6", "train.micro_batch=2", "optimizer.warmup_ratio=0", "optimizer.min_lr_ratio=1"]
    sgd = partial(torch.optim.SGD, lr=0.05, momentum=0.9)
    config = load_config(None, [*settings, "optimizer.max_grad_norm=0"])
    summary = Trainer(config, model=model, data=examples, objective=Plain(), optimizer=sgd, callbacks=[callback]).fit()

    optimizer, batch, losses = sgd(plain.parameters()), torch.utils.data.default_collate(examples), []
    for _ in range(4):
        with collect_auxiliary() as terms:
            total, count = Plain().loss(plain(batch), batch)
        (total / count + sum(term.weight * term.total / term.count for term in terms if term.weight)).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(total.item() / count.item())
    assert [line["loss"] for line in read_metrics(tmp_path)] == pytest.approx(losses, rel=1e-5)
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
    assert (summary["steps"], callback.total) == (4, pytest.approx(sum(losses), rel=1e-5))
    with pytest.raises(UsageError, match="was given to the Trainer by a script"):
        read_job(load_config(tmp_path / "config.resolved.yaml"))


def test_a_datasets_records_are_tokenised_as_a_files_are(config_file, tmp_path):
    records = [{"input_ids": torch.arange(start, start + 9)} for start in range(40)]
    lines = (json.dumps({"input_ids": each["input_ids"].tolist()}) for each in records)
    (tmp_path / "a.jsonl").write_text("\n".join(lines))
    config = load_config(config_file, [f"data.path={tmp_path / 'a.jsonl'}"])
    given = read_job(Trainer(config, data=records).config).data
    assert given.train.fingerprint == read_job(config).data.train.fingerprint
    assert given.lines[0].startswith("<python>:list: ")


class Lossless(Objective):
    pass


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"callbacks": [Callback]}, "each callback must be a Callback"),
        ({"objective": own_parts.Entropy}, "objective must be"),
        ({"objective": Lossless()}, "Lossless needs a method `loss"),
        ({"optimizer": torch.optim.SGD([torch.ones(1)])}, "takes a class or a function"),
        ({"model": nn.Linear(2, 2)}, "must return a list or an nn.Sequential"),
        ({"data": torch.utils.data.DataLoader([1])}, "not a DataLoader"),
        ({"data": []}, "has no examples"),
        ({"data": [(torch.ones(2), 1)]}, "takes records"),
        ({"held_out": ["text"]}, "goes with data="),
        ({"model": [nn.Embedding(256, 4), nn.Linear(4, 256)]}, "Set optimizer.lr"),
    ],
)
def test_a_wrong_part_is_named_before_any_rank_starts(config_file, parts, message):
    with pytest.raises(UsageError, match=message):
        Trainer(load_config(config_file, ["optimizer.lr=null", "pipeline.schedule=1f1b"]), **parts).fit()


def trainer_of(tmp_path, *settings, **parts):
    """With a small regression's for each part that is not given."""
    usual = [f"run.dir={tmp_path}", f"recovery.memory_dir={tmp_path}", "train.steps=2", "pipeline.kernels=torch"]
    own = {"model": own_parts.network(), "data": own_parts.Points(), "objective": own_parts.Regression()}
    return Trainer(load_config(None, [*usual, "optimizer.lr=0.1", *settings]), **own | parts)


def test_muon_is_measured_though_it_takes_only_matrices():
    muon = OptimizerConfig(name="torch.optim:Muon")
    for shape, name in (((1,), "AdamW"), ((2, 2), "Muon")):
        assert class_name(_optimizer(muon, [nn.Parameter(torch.ones(shape))])) == name


def test_a_partial_with_no_rate_gets_the_configs(tmp_path):
    for options, rate in (({"momentum": 0.9}, 0.1), ({"lr": 0.5}, None)):
        assert trainer_of(tmp_path, optimizer=partial(torch.optim.SGD, **options)).config.optimizer.lr == rate


def test_a_held_out_metric_is_weighted_by_its_own_count(on_ranks):
    own = [*OWN, f"objective.kind={PARTS}:Recall", f"data.held_out_function={PARTS}:Points", "train.steps=1"]
    own += ["train.global_batch=7", "train.micro_batch=2"]  # One replica has nothing of the last batch.
    runs = on_ranks("train", 2, {"pipeline": own, "sharded": [*own, *SHARDED], "tensor": [*own, *TENSOR]})
    targets = torch.stack([own_parts.Points()[index]["y"] for index in range(23)])
    expected = targets[targets[:, 0] > 0, 1].mean().item()
    assert [run.metrics[-1]["held_out_positive"] for run in runs.values()] == pytest.approx([expected] * 3, rel=1e-5)


def test_a_callbacks_change_takes_effect_or_is_refused(on_ranks):
    def meddling(how):
        return [*OWN, "optimizer.lr=0.1", f"train.callbacks.meddle={{class: '{PARTS}:Meddle', how: {how}}}"]

    runs = on_ranks(
        "train", 1, {"half": meddling("halve")} | {f"refused {n}": meddling(n) for n in ("rate", "unfreeze")}
    )
    assert max(line["learning_rate"] for line in runs["half"].metrics) == pytest.approx(0.05)
    assert runs["half"].metrics[-1]["late"] == 1
    assert "Change them in on_before_update" in runs["refused rate"].refusal
    assert "0.weight was unfrozen" in runs["refused unfreeze"].refusal


def fit_in_bf16(folder):
    model = own_parts.network()
    model.insert(1, own_parts.Counting())
    frozen, trained = model[0].weight.clone(), model[-1].weight.clone()
    Trainer._from_script = False
    trainer_of(folder, "precision.dtype=bf16", model=model).fit()
    assert torch.equal(model[0].weight, frozen)
    assert not torch.equal(model[-1].weight, trained)
    assert model[1].calls == 8


def test_fit_hands_back_extra_state_and_leaves_frozen_weights_unrounded(stageloom, forked_ranks):
    code = f"import sys; from {PARTS.replace('own', 'test_own')} import fit_in_bf16; sys.exit(fit_in_bf16('run'))"
    stageloom("train", fault=code, PYTHONPATH=str(Path(__file__).parents[3])).succeeds()


def test_what_a_copy_of_the_given_blocks_would_lose_is_kept_or_refused(tmp_path):
    model, holder = own_parts.network(), own_parts.Stop()
    holder.head, model[-1].weight.decays = model[-1], False
    assert not read_job(trainer_of(tmp_path, model=model).config).model.build().module[-1].weight.decays
    for parts, message in (
        ({"callbacks": [holder]}, "Stop refers to the weights of model="),
        ({"optimizer": lambda _: model}, "the optimizer's function refers"),
    ):
        with pytest.raises(UsageError, match=message):
            trainer_of(tmp_path, model=model, **parts).fit()
    model[-1].weight.register_hook(torch.zeros_like)
    with pytest.raises(UsageError, match=r"3\.weight has a hook"):
        trainer_of(tmp_path, model=model).fit()


def refit(job):
    """A finished run, and then a script that has changed. Gives each refusal."""
    refusals = []
    for rate, width in ((0.1, 8), (0.1, 8), (0.2, 8), (0.1, 4)):
        model = [own_parts.Entry(6, width), nn.Linear(width, 8), nn.Linear(8, 3)]
        trainer = Trainer(job.config, model=model, optimizer=partial(torch.optim.SGD, lr=rate))
        try:
            train_rank(prepare_job(trainer.config))
        except UsageError as error:
            refusals.append(str(error))
    return refusals


def test_a_finished_run_does_not_pass_for_that_of_other_parts(on_ranks):
    rate, width = on_ranks(refit, 1, {"run": [*OWN, "train.steps=1"]})["run"].value
    assert "the script's optimizer has changed" in rate
    assert "the script's model has changed" in width


def test_a_subset_keeps_its_collate_and_a_batch_encoding_is_a_dict():
    class Rows(list):
        def collate(self, examples):
            return UserDict(ids=-torch.tensor(examples))

    split = DatasetSplit(torch.utils.data.Subset(Rows([1, 2, 3]), [0, 2]), seed=0)
    microbatch = split.microbatch([0, 1], torch.device("cpu"))
    assert (microbatch["ids"].tolist(), split.tokens(microbatch)) == ([-1, -3], 2)
