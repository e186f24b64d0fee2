run:
  dir: runs/vae
model:
  num_hidden_layers: 1
  hidden_size: 8
  num_attention_heads: 2
  intermediate_size: 16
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
hiddens:
  enc_output_name: z
  transform:
    bottleneck:
      cls_name: perceiver
      hidden_steps: 2
    posterior:
      cls_name: cond_gaussian
      latent_size: 4
  loss:
    kl:
      cls_name: vae
