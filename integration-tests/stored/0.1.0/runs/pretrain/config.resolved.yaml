version: 1
run:
  dir: runs/pretrain
  seed: 0
  trace: false
model:
  name: null
  from_scratch: false
  function: null
  num_hidden_layers: 2
  num_decoder_layers: null
  hidden_size: 8
  intermediate_size: 16
  num_attention_heads: 2
  num_key_value_heads: null
  tie_word_embeddings: true
  dropout: 0.0
  balancing_weight: null
  lora_rank: 0
  lora_alpha: null
  lora_dropout: 0.0
  lora_targets: []
data:
  path: book.txt
  sequence_length: 96
  held_out_path: null
  format: null
  subset: null
  split: null
  held_out_split: null
  columns: {}
  tokenizer: null
  chat_template: null
  special_tokens: text
  packing: null
  too_long: truncate
  skip_bad_records: false
  cache_dir: cache
objective:
  kind: pretrain
  reduction: token
  mtp_depth: 1
  mtp_weight: 0.1
  beta: null
  gamma: null
  loss_type: sigmoid
  label_smoothing: 0.0
  sft_weight: 0.0
  reference: cached
  reference_cache: null
train:
  steps: 2
  epochs: null
  global_batch: 4
  micro_batch: 2
optimizer:
  lr: 0.03
  warmup_ratio: 0.05
  min_lr_ratio: 0.1
  weight_decay: 0.1
  beta1: 0.9
  beta2: 0.95
  max_grad_norm: 1.0
parallel:
  pipeline: 2
  data: 1
  tensor: 1
  shard: none
  tensor_plan: {}
pipeline:
  schedule: 1f1b
  recompute: null
  memory_limit: null
  kernels: torch
  plan: null
  timeout: 600.0
precision:
  dtype: fp32
  keep_fp32: []
  overrides: {}
  loss_scale: null
mup:
  base_width: 4
  base_heads: 1
  base_layers: 1
  depth_alpha: 1.0
  output_mult: 1.0
  scale_weight_decay: true
  scale_eps: false
  roles: {}
hiddens:
  transform: {}
  loss: {}
  enc_output_name: hiddens
  tokens_loss_weight: 1.0
  loss_prefix: hiddens_
  reduction: mean
  classes: {}
checkpoint:
  every: 500
  keep: 2
recovery:
  max_restarts: 3
  keep_last_step: true
  memory_dir: null
evaluation:
  every: 100
  tokens: 192
sample:
  tokens: 0
  prompt: 'The '
  temperature: 0.7
