"""The Ascend backend. `stageloom.core.get_backend` finds it under the name `ascend`, so nothing is exported."""
