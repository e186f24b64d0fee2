run:
  dir: runs/dpo
model:
  name: base
  lora_rank: 2
data:
  path: pairs.jsonl
  sequence_length: 96
  cache_dir: cache
train:
  steps: 2
  global_batch: 12
  micro_batch: 2
optimizer:
  lr: 0.03
pipeline:
  schedule: 1f1b
  kernels: torch
evaluation:
  tokens: 192
objective:
  kind: dpo
