# Fine-tuning on questions about images. As it stands, it downloads a model of 0.5 GB and shows it drawn shapes.
#
#   stageloom train examples/images.yaml
#   stageloom train examples/images.yaml data.function=null data.path=photos/chats.jsonl
#   stageloom export runs/images my-model
#
# docs/images.md has the forms of records, and the other keys.

run:
  dir: runs/images

model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
  lora_rank: 8
  projector: full  # The tower stays frozen, and the language model gets the adapters.

data:
  function: examples/drawings.py:records
  image_processor:
    do_image_splitting: false  # One tile for each image, and not seventeen.

objective:
  kind: sft

train:
  steps: 20
  global_batch: 8

parallel:
  cpu_pipeline: 2  # On accelerators the planner picks the layout.
