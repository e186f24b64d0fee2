"""Moved to stageloom.models._rows.packing."""

from stageloom.models._rows.packing import context_problem

__all__ = ["context_problem"]
