run:
  dir: runs/pretrain
model:
  num_hidden_layers: 2
  hidden_size: 8
  num_attention_heads: 2
  intermediate_size: 16
  tie_word_embeddings: true
data:
  path: book.txt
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
mup:
  base_width: 4
  base_heads: 1
  base_layers: 1
objective:
  mtp_depth: 1
parallel:
  pipeline: 2
