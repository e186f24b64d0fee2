"""Helpers for tensors and modules, which know nothing of pipelines."""
