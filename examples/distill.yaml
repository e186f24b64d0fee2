# Distils SmolLM2-135M into a student of 8 million parameters. It downloads 270 MB.
#
#   stageloom train examples/distill.yaml
#   stageloom train examples/distill.yaml objective.teacher_top_k=64 run.dir=runs/cached    the teacher runs only once
#   stageloom export runs/distill my-model
#
# docs/distillation.md explains the objective, and docs/config.md lists the other keys.

run:
  dir: runs/distill

model:
  name: HuggingFaceTB/SmolLM2-135M  # Its architecture and its tokenizer.
  from_scratch: true
  overrides:
    num_hidden_layers: 4
    hidden_size: 144
    intermediate_size: 384
    num_attention_heads: 3
    num_key_value_heads: 3

data:
  path: builtin:python-docs
  sequence_length: 128

objective:
  kind: distill
  teacher: HuggingFaceTB/SmolLM2-135M
  temperature: 1.0
  sft_weight: 0.1  # Of the next-token loss.

train:
  steps: 100
  global_batch: 8

parallel:
  cpu_pipeline: 2  # On accelerators the planner picks the layout.

evaluation:
  every: 50
  tokens: 2048
