"""Moved to stageloom.core._internal."""

from stageloom.core._internal import one_thread

__all__ = ["one_thread"]
