"""The `stageloom` command. Its Python API is `stageloom.trainer.objectives` and `stageloom.trainer.latents`."""
