import os
import re
from pathlib import Path

import pytest
import yaml
from omegaconf import OmegaConf

from packages.core.tests.fuzzing import fuzz, mutate_text
from stageloom.core import UsageError
from stageloom.trainer._config.load import key_types
from stageloom.trainer._train.configs.load import config_text, load_config
from stageloom.trainer._train.configs.schema import Config
from stageloom.trainer._train.trainer import prepare_job


def test_overrides_replace_the_file_and_are_typed(config_file):
    config = load_config(config_file, ["train.steps=1e3", "optimizer.lr=3e-4", "run.trace=true", "run.seed=010"])
    assert (config.train.steps, config.optimizer.lr, config.run.trace, config.run.seed) == (1000, 3e-4, True, 10)
    assert config.train.microbatches == 4


@pytest.mark.parametrize("text", ["010", "no", "a: b", "[x]", "# not a comment", "1e3"])
def test_text_stays_as_typed(config_file, text):
    assert load_config(config_file, [f"run.dir={text}"]).run.dir == text


def test_choices_may_be_spelt_loosely(config_file):
    overrides = ["pipeline.schedule=ZB_H1", "pipeline.recompute=None", "precision.dtype=FP32"]
    config = load_config(config_file, [*overrides, "pipeline.memory_limit=1.5 GiB"])
    assert (config.pipeline.schedule, config.pipeline.recompute, config.precision.dtype) == ("zb-h1", "none", "fp32")
    assert config.pipeline.memory_bytes == 3 << 29


@pytest.mark.parametrize(("text", "tokens"), [("null", None), ("[]", []), ("7", [7]), ("[3, 2]", [2, 3])])
def test_a_list_that_may_be_null_is_set_and_read_back(config_file, text, tokens):
    lora = ["model.name=base", "model.lora_rank=2", "model.lora_targets=null"]
    config = load_config(config_file, [*lora, f"model.lora_tokens={text}"])
    assert (config.model.lora_tokens, config.model.lora_targets) == (tokens, [])
    config_file.write_text(config_text(config))
    assert load_config(config_file).model == config.model
    with pytest.raises(UsageError, match="lora_tokens must be a list of ids"):
        load_config(config_file, ["model.lora_tokens=end"])


@pytest.mark.parametrize("name", ["loss", "held_out_loss", "eval_loss"])
def test_the_best_figure_may_have_a_prefix(config_file, name):
    assert load_config(config_file, [f"evaluation.best={name}", "evaluation.every=1"]).evaluation.figure == "loss"


def test_a_template_is_not_taken_by_name(config_file):
    with pytest.raises(UsageError, match="path of a Jinja file"):
        prepare_job(load_config(config_file, ["data.chat_template=chatml"]))


def test_a_config_needs_no_file():
    assert load_config(Path(os.devnull), ["data.path=book.txt"]).data.path == "book.txt"


def test_an_entry_of_a_mapping_is_set_or_removed_alone(config_file):
    roles = ["mup.base_width=8", "mup.base_heads=2", "mup.roles=a:input,b:fixed"]
    config = load_config(config_file, [*roles, "mup.roles.layers.0.up=hidden", "mup.roles.a=null"])
    assert config.mup.roles == {"b": "fixed", "layers.0.up": "hidden"}


def test_entries_keep_their_punctuation(config_file):
    globs, columns = ["[ab]*.norm[12]", "layers.[0,1].mlp"], {"prompt": "Q: what, exactly", "completion": "Agents'"}
    given = [f"precision.keep_fp32={','.join(globs)}", """data.columns=prompt:"Q: what, exactly",completion:Agents'"""]
    config = load_config(config_file, given)
    assert (config.precision.keep_fp32, config.data.columns) == (globs, columns)
    assert load_config(config_file, [f"precision.keep_fp32={globs[0]}"]).precision.keep_fp32 == globs[:1]
    assert load_config(config_file, [f"precision.keep_fp32={globs}"]).precision.keep_fp32 == globs
    config_file.write_text(config_text(config), "utf-8")
    assert load_config(config_file) == config


def test_epochs_become_steps_and_the_command_line_wins(config_file, tmp_path):
    (tmp_path / "ten.jsonl").write_text('{"prompt": "a", "completion": "b"}\n' * 10)
    data = ["objective.kind=sft", f"data.path={tmp_path / 'ten.jsonl'}", "evaluation.tokens=0"]
    assert prepare_job(load_config(config_file, [*data, "train.epochs=2.1"])).config.train.steps == 3  # of 7 rows
    config_file.write_text(config_file.read_text().replace("steps: 5", "epochs: 7"))
    assert prepare_job(load_config(config_file, data)).config.train.steps == 10
    assert prepare_job(load_config(config_file, [*data, "train.steps=4"])).config.train.steps == 4


@pytest.mark.parametrize("part", ["", "weights", "checkpoints/step-00000002"])
def test_a_run_is_not_taken_for_a_model(config_file, tmp_path, part):
    (tmp_path / "sft" / part).mkdir(parents=True)
    (tmp_path / "sft/config.resolved.yaml").touch()
    with pytest.raises(UsageError, match=f"stageloom export {tmp_path / 'sft'} my-model"):
        load_config(config_file, [f"model.name={tmp_path / 'sft' / part}"])


def test_references(config_file, monkeypatch):
    monkeypatch.setenv("SCRATCH", "/scratch")
    config = load_config(config_file, ["run.dir=${oc.env:SCRATCH}/s${run.seed}", "run.seed=${train.steps}"])
    assert (config.run.dir, config.run.seed) == ("/scratch/s5", 5)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.step=3", "Did you mean train.steps"),
        ("trian.steps=3", "Did you mean train.steps"),
        ("train.lr=3", "Did you mean optimizer.lr"),
        ("Train.Micro-Batch=3", "Did you mean train.micro_batch"),
        ("model.layers=3", "Did you mean model.num_hidden_layers"),
        ("checkpoint.keep=0", "checkpoint.keep must be"),
        ("pipeline.timeout=0", "pipeline.timeout"),
        ("train=3", "train is a section"),
        ("train.steps", "key=value"),
        ("train.steps=2.5", "whole number"),
        ("train.steps=null", "whole number"),
        ("train.steps=0", "from 1 to"),
        ("train.steps=???", "train.steps is not set"),
        ("optimizer.lr=nan", "finite"),
        ("optimizer.lr=inf", "finite"),
        ("train.global_batch=100000", "limit is 4,096"),
        ("pipeline.schedule=interleave", "Did you mean interleaved"),
        ("optimizer.learning_rate=1", "Did you mean optimizer.lr"),
        ("data.max_length=512", "Did you mean data.sequence_length"),
        ("lora.rank=8", "Did you mean model.lora_rank"),
        ("precision=bf16", "Did you mean precision.dtype"),
        ("mup.roles.lm_head=head", "Choose from fixed"),
        ("mup.roles.lm_head=", "name:value"),
        ("data.columns.prompt=${run.dir}", "cannot hold"),
        ("pipeline.memory_limit=80", "Give a unit"),
        ("pipeline.schedule=zb-w", "Choose from auto, gpipe"),
        ("pipeline.schedule=missing.json", "missing.json"),
        ("pipeline.kernels=tiny.yaml", "no kernel choices"),
        ("pipeline.recompute=some", "none, full, advance, bubble"),
        ("pipeline.memory_limit=lots", "pipeline.memory_limit"),
        ("pipeline.memory_limit=0", "more than 0"),
        ("parallel.data=0", "parallel.data"),
        ("parallel.shard=zero", "parallel.shard"),
        ("objective.kind=ppo", "not supported"),
        ("objective.beta=0.2", "is for dpo or simpo or distill, and objective.kind is pretrain"),
        ("objective.mtp_depth=16", "below data.sequence_length=16"),
        ("precision.dtype=int8", "not supported"),
        ("parallel.pipeline=5", "4 blocks"),
        ("parallel.pipeline=3", "zb-v cannot run with parallel.pipeline=3"),
        ("model.hidden_size=18", "multiple of 4"),
        ("model.num_key_value_heads=3", "must divide"),
        ("data.path=missing.txt", "does not exist"),
        ("run.dir=${oc.decode:1}", "may refer only"),
        ("run.dir=${${run.seed}}", "may refer only"),
        ("run.dir=${nowhere}", "nowhere"),
        ("run.dir=${run.dir}", "run.dir"),
        ("run.dir=" + "${run.seed}" * 100, "limit is 16"),
        ("run.dir=caf\udce9", "LC_ALL"),
        ("version=2", "version 2"),
    ],
)
def test_a_mistake_is_named(config_file, override, message, monkeypatch):
    monkeypatch.chdir(config_file.parent)
    with pytest.raises(UsageError, match=re.escape(message)):
        prepare_job(load_config(config_file, [override]))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("lora:\n  r: 8\n", "Did you mean model.lora_rank"),
        ("train: {steps: 1, epochs: 1}\n", "both set the run's length"),
        ("data.path: a\ntrain.epochs: 2\ncheckpoint.every: ${train.steps}\n", "refers to train.steps"),
        ("precision:\n  keep_fp32: {lm_head: true}\n", "must be a list"),
        ("- a\n- b\n", "not a config"),
        ("train:\n  steps: 1\n  stepz: 2\n", "line 3: unknown key train.stepz"),
        ("base_model: a\nlora_r: 8\ntf32: true\n", "2 more:\n  lora_r. Did you mean model.lora_rank?\n  tf32."),
        ("data:\n  sources:\n  - {path: a}\n  - {path: b}\n", "Give each entry a name"),
        ("train:\n  steps: 1\ntrain.steps: 2\n", "line 3: train.steps is set a second time"),
        ("train:\n\tsteps: 1\n", "Use spaces"),
        ("train:\n  steps:\xa01\n  micro_batch: 1\n", "no-break spaces"),
        ("train:\n  steps: [1]\n", "takes one value"),
        ("run:\n  dir: !!python/name:os.getcwd\n", "not tagged objects"),
        ("train: &a\n  train: *a\n", "32 deep"),
        ("a: " + "[" * 5000, "nested"),
        ("#" * 200_000, "longer than"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_file_is_named(config_file, text, message):
    config_file.write_text(text, "utf-8")
    with pytest.raises(UsageError, match=re.escape(message)):
        load_config(config_file)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_is_the_same(config_file, encoding):
    clean = load_config(config_file)
    config_file.write_text(config_file.read_text(), encoding, newline="\r\n")
    assert load_config(config_file) == clean


@pytest.mark.parametrize("prompt", ["null", "é: \n\t'x' ", r"\${a} \\\${b}", "1e3", "a\x85b"])
def test_the_stored_config_loads_as_it_was(config_file, prompt):
    config = load_config(config_file, ["pipeline.memory_limit=1000000"])
    config.sample.prompt = prompt
    config_file.write_text(config_text(config), "utf-8")
    assert load_config(config_file) == config


def loads_and_stores(path, overrides=()):
    config = load_config(path, overrides)
    config.train.count_steps(100)
    (stored := path.with_name("stored.yaml")).write_text(config_text(config), "utf-8")
    try:
        assert load_config(stored) == config
    except UsageError as refusal:
        raise AssertionError("the stored config is refused") from refusal


def test_a_damaged_file_loads_or_is_refused(config_file):
    entries = "precision: {keep_fp32: [a, b], overrides: {c: bf16}}\nsample:\n  prompt: ${run.dir}\n"
    latents = (
        "hiddens:\n  transform:\n    - q: {cls_name: cond_gaussian}\n  loss: {kl: {cls_name: vae, loss_weight: 1}}\n"
    )
    samples = [(config_file.read_text() + more).encode() for more in (entries, latents)]
    assert len(fuzz(loads_and_stores, samples, config_file, mutate_text, cases=20)) == 2


def test_any_setting_loads_or_is_refused(config_file):
    pieces = ["1", "-", ".", "e9", "${", "}", "${run.seed}", "${train}", "null", "???", " ", "\\", "é", "9" * 30]
    pieces += ["~", ":", ",", "[", "]", "{", "'", "=", "²", "٣", "nan", "true", "9" * 5000, "*a", "\n", "\x85", "/"]
    keys = [
        *key_types(Config),
        "data.columns.prompt",
        "precision.overrides.a.b",
        "hiddens.loss.kl.x",
        "hiddens.classes.c",
    ]

    def add_setting(data, random):
        value = "".join(random.choices(pieces, k=random.randint(0, 4)))
        key = random.choice(keys) + random.choice(pieces) * (random.random() < 0.1)
        return data + f"\0{key}={value}".encode()

    def read(path):
        loads_and_stores(config_file, path.read_bytes().decode().split("\0"))

    assert len(fuzz(read, [b"run.seed=1"], config_file.with_name("settings"), add_setting, cases=80)) == 2


def test_the_generated_reference_has_every_key_with_the_default_that_omegaconf_gives():
    if not (page := Path(__file__).parents[3] / "docs/config.md").exists():
        pytest.skip("the docs are not beside these tests")
    rows = dict(re.findall(r"^\| `([\w.]+)` \| `(.*?)` \| [\w ]+ \| \S", page.read_text("utf-8"), re.MULTILINE))
    assert set(rows) == set(key_types(Config))
    defaults = OmegaConf.structured(Config)
    for key, written in rows.items():
        assert OmegaConf.select(defaults, key, default="required") == yaml.safe_load(written), key
