"""The trainer's features, the pairs of them that have no meaning, and the settings for a row of levels."""

from pathlib import Path

from stageloom.schedules import KINDS

OFF_ON = ("off", "on")
#: The first level of each is the plainest. Every row is also exported, and has a short last microbatch.
ALL = {
    "schedule": ("auto", *KINDS),
    "model": ("scratch", "own", "gemma2", "t5", "gpt2", "mixtral-anew"),
    "objective": ("pretrain", "sft", "dpo", "dpo-live", "simpo", "orm"),
    "recompute": ("null", "none", "full", "advance", "bubble"),
    "replicas": ("one", "none", "optimizer", "weights"),
    "resume": ("never", "same", "into", "out"),
    "hiddens": ("off", "vae", "vq"),
    "mup": ("off", "width", "depth"),
    "dtype": ("fp32", "bf16", "fp16"),
    "island": ("off", "fp32", "bf16"),
    "pipeline": ("1", "2"),
    "tensor": ("1", "2"),
    "lora": OFF_ON,
    "multi_token": OFF_ON,
    "tied": OFF_ON,
    "packing": OFF_ON,
    "reduction": ("token", "microbatch"),
    "dropout": OFF_ON,
    "memory_limit": OFF_ON,
    "optimizer": ("clipped", "unclipped"),
    "evaluation": OFF_ON,
    "sample": OFF_ON,
    "keep_last_step": ("true", "false"),
    "trace": ("false", "true"),
    "kernels": ("torch", "auto"),
}
#: For the tests. Of levels that share their code, it keeps the one that runs the most of it.
QUICK = ALL | {
    "schedule": ("auto", "zb-v"),
    "model": ("scratch", "own", "gemma2", "t5"),
    "objective": ("sft", "dpo-live"),
    "recompute": ("null", "advance"),
    "replicas": ("one", "weights"),
    "resume": ("into", "out"),
    "dtype": ("fp32", "fp16"),
    "hiddens": ("off", "vae"),
    "island": ("off", "fp32"),
    "mup": ("off", "width"),
    "reduction": ("token",),
    "optimizer": ("clipped",),
    "evaluation": ("on",),
    "sample": ("on",),
    "keep_last_step": ("true",),
    "trace": ("false",),
    "kernels": ("torch",),
}

PAIRS, LATENT = ("dpo", "dpo-live", "simpo", "orm"), ("vae", "vq")
PRETRAINED = ("gemma2", "t5", "gpt2")
#: Any of these levels of one feature, with any of those of another, is refused with this message.
REFUSALS = [
    ({"hiddens": LATENT, "objective": PAIRS}, "has no likelihood or score"),
    ({"hiddens": LATENT, "packing": ("on",)}, "each example has a latent"),
    ({"hiddens": LATENT, "model": ("own",)}, "Your own blocks can use HiddensBlock"),
    ({"hiddens": LATENT, "model": ("gemma2", "gpt2", "mixtral-anew")}, "a hiddens section trains a T5"),
    ({"hiddens": ("off",), "model": ("t5",)}, "model_type t5"),
    ({"lora": ("on",), "model": ("scratch", "own", "mixtral-anew")}, "adapts a pretrained model"),
    ({"multi_token": ("on",), "objective": PAIRS}, "is for pretrain or sft"),
    ({"multi_token": ("on",), "model": ("own",)}, "layers of the model's own kind"),
    ({"reduction": ("microbatch",), "objective": PAIRS}, "is for pretrain or sft"),
    ({"packing": ("on",), "objective": PAIRS}, "pairs are not packed"),
    ({"mup": ("depth",), "model": ("own",)}, "residual branches"),
]

_COMMON = """
    model.num_hidden_layers=2 model.hidden_size=16 model.num_attention_heads=2 data.tokenizer=bytes
    data.sequence_length=20 train.steps=4 train.global_batch=5 train.micro_batch=2 optimizer.lr=3e-3
    checkpoint.every=2 recovery.memory_dir=memory evaluation.every=2 sample.temperature=0 sample.prompt=ab
"""
_SETTINGS = {
    "objective": {
        "pretrain": "data.path=texts.jsonl data.held_out_path=texts-held.jsonl",
        "sft": "data.path=answers.jsonl data.held_out_path=answers-held.jsonl objective.kind=sft",
        "dpo": "objective.kind=dpo",
        "dpo-live": "objective.kind=dpo objective.reference=live objective.loss_type=hinge objective.sft_weight=0.2",
        "simpo": "objective.kind=simpo objective.label_smoothing=0.1",
        "orm": "objective.kind=orm",
    },
    "replicas": {shard: f"parallel.data=2 parallel.shard={shard}" for shard in ("none", "optimizer", "weights")},
    "hiddens": {
        "vae": """hiddens.transform.read.cls_name=perceiver hiddens.transform.read.hidden_steps=2
            hiddens.transform.read.num_self_attention_per_cross_attention=0
            hiddens.transform.q.cls_name=cond_gaussian hiddens.transform.q.latent_size=6
            hiddens.loss.kl.cls_name=vae hiddens.loss.kl.loss_weight=0.05 hiddens.enc_output_name=z""",
        "vq": """hiddens.transform.q.cls_name=vq hiddens.transform.q.codebook_size=4 hiddens.transform.q.latent_size=3
            hiddens.transform.q.output_name=z hiddens.loss.c.cls_name=commitment hiddens.loss.c.input_name=z
            hiddens.enc_output_name=z""",
    },
    "mup": {
        "width": "mup.base_width=8 mup.output_mult=0.7",
        "depth": "mup.base_width=8 mup.base_layers=1 mup.depth_alpha=0.5 mup.scale_eps=true",
    },
    # A dynamic scale would skip steps that the reference takes.
    "dtype": {"bf16": "precision.dtype=bf16", "fp16": "precision.dtype=fp16 precision.loss_scale=64"},
    "lora": {"on": "model.lora_rank=2"},
    "multi_token": {"on": "objective.mtp_depth=2 objective.mtp_weight=0.5"},
    "tied": {"on": "model.tie_word_embeddings=true"},
    "packing": {"on": "data.packing=true", "off": "data.packing=false"},
    "dropout": {"on": "model.dropout=0.2"},
    "optimizer": {
        "clipped": "optimizer.max_grad_norm=0.2",
        "unclipped": "optimizer.max_grad_norm=0 optimizer.weight_decay=0 optimizer.beta1=0.5",
    },
    "evaluation": {"off": "evaluation.tokens=0"},
    "sample": {"on": "sample.tokens=2"},
}
_KEYS = {
    "schedule": "pipeline.schedule",
    "recompute": "pipeline.recompute",
    "pipeline": "parallel.pipeline",
    "tensor": "parallel.tensor",
    "reduction": "objective.reduction",
    "keep_last_step": "recovery.keep_last_step",
    "trace": "run.trace",
    "kernels": "pipeline.kernels",
}


def settings(row):
    """The overrides of an empty config. `resume` and `memory_limit` are done by whoever runs it."""
    found = [*_COMMON.split(), *(f"{key}={row[feature]}" for feature, key in _KEYS.items())]
    if row["objective"] in PAIRS:
        found += ["data.path=pairs.jsonl", "data.held_out_path=pairs-held.jsonl"]
    found += [each for feature, levels in _SETTINGS.items() for each in levels.get(row[feature], "").split()]
    return [*found, *_for_the_model(row)]


def _for_the_model(row):
    model, scores = row["model"], row["objective"] == "orm"
    if model == "own":
        yield f"model.function={Path(__file__).with_name('own.py')}:blocks"
        yield "parallel.tensor_plan=*.up:column,*.down:row" + ("" if scores else ",0:vocabulary,4:column")
    elif model != "scratch":
        yield f"model.name={model.removesuffix('-anew')}-tied-{row['tied']}"
        yield f"model.from_scratch={model not in PRETRAINED}"
    if row["lora"] == row["dropout"] == "on":
        yield "model.lora_dropout=0.2"
    if row["mup"] != "off":  # But for GPT-2's, the heads have grown in size.
        yield f"mup.base_heads={4 if model in ('gemma2', 'mixtral-anew') else 2}"
    layer = {"own": "1", "gpt2": "transformer.h.0.mlp"}.get(model, "model.layers.0.mlp")
    layer = layer if row["hiddens"] == "off" else "encoder.block.0"
    if row["island"] == "bf16":
        yield f"precision.overrides={layer}:bf16"
    elif row["island"] == "fp32":
        yield f"precision.keep_fp32={layer}" + ("" if scores else ",4" if model == "own" else ",lm_head")


def ranks(row):
    return int(row["pipeline"]) * int(row["tensor"]) * (1 if row["replicas"] == "one" else 2)


def refusals(row):
    """The messages that may refuse it. It need not have every feature."""
    return [says for rule, says in REFUSALS if all(row.get(feature) in levels for feature, levels in rule.items())]
