"""The CUDA backend. `stageloom.core.get_backend` finds it under the name `cuda`, so nothing is exported."""
