run:
  dir: runs/sft
model:
  num_hidden_layers: 1
  hidden_size: 8
  num_attention_heads: 2
  intermediate_size: 16
  tie_word_embeddings: true
data:
  path: chats.jsonl
  sequence_length: 96
  cache_dir: cache
train:
  steps: 2
  global_batch: 4
  micro_batch: 2
optimizer:
  lr: 0.03
pipeline:
  schedule: 1f1b
  kernels: torch
evaluation:
  tokens: 192
objective:
  kind: sft
precision:
  dtype: fp16
parallel:
  data: 2
  shard: optimizer
