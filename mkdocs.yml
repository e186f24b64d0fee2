# The manual as a site: `./dev docs`. Paths are from the repository's root, as tasks/site_hooks.py arranges.
site_name: stageloom
site_description: Train models too large for one device, on the fastest pipeline schedule that fits
site_dir: build/site
use_directory_urls: false
strict: true
hooks: [tasks/site_hooks.py]
extra_css: [tasks/site.css]
watch: [README.md, CHANGELOG.md, CONTRIBUTING.md]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # The theme's fonts would come from another host.
  features: [content.code.copy, navigation.footer, navigation.tabs, search.highlight]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}

plugins:
  - search:
      # A key such as `model.lora_rank` is one word.
      separator: '[\s\-,:;=\[\]()"/]+|\.(?!\w)'

markdown_extensions:
  - toc: {permalink: true, toc_depth: 3}

nav:
  - Start:
      - Overview: README.md
      - docs/tutorial.md
      - docs/concepts.md
      - docs/doctor.md
      - docs/troubleshooting.md
  - Guides:
      - docs/training.md
      - docs/python.md
      - docs/models.md
      - docs/lora.md
      - docs/data.md
      - docs/images.md
      - docs/objectives.md
      - docs/distillation.md
      - docs/optimizers.md
      - docs/evaluation.md
      - docs/recovery.md
      - docs/batching.md
      - docs/operators.md
      - docs/clusters.md
  - Parallelism:
      - docs/parallel.md
      - docs/schedules.md
      - docs/search.md
      - docs/recomputation.md
      - docs/experts.md
      - docs/context.md
      - docs/sequence.md
      - docs/profiler.md
      - docs/combinations.md
  - Libraries:
      - docs/pipeline.md
      - docs/split.md
      - docs/precision.md
      - docs/mup.md
      - docs/hiddens.md
      - docs/megatron.md
      - docs/core.md
      - docs/backends.md
      - docs/writing-a-backend.md
  - Reference:
      - docs/config.md
      - docs/commands.md
      - docs/architectures.md
      - docs/formats.md
      - API:
          - docs/api.md
          - docs/api/trainer.md
          - docs/api/trainer.objectives.md
          - docs/api/trainer.latents.md
          - docs/api/schedules.md
          - docs/api/schedules.stages.md
          - docs/api/models.md
          - docs/api/profiler.md
          - docs/api/precision.md
          - docs/api/mup.md
          - docs/api/hiddens.md
          - docs/api/megatron.md
          - docs/api/core.md
          - docs/api/core.devices.md
          - docs/api/core.testing.md
          - docs/api/core.testing.conformance.md
          - docs/api/backends.cpu.md
  - Coming from:
      - TRL and axolotl: docs/coming-from/trl.md
      - torchtitan: docs/coming-from/torchtitan.md
      - torch.distributed.pipelining: docs/coming-from/torch-pipelining.md
      - Megatron: docs/coming-from/megatron.md
      - MindSpeed: docs/coming-from/mindspeed.md
      - NeMo: docs/coming-from/nemo.md
      - mup: docs/coming-from/mup.md
  - Project:
      - docs/benchmarks.md
      - docs/architecture.md
      - CHANGELOG.md
      - CONTRIBUTING.md
      - Licence: LICENSE
