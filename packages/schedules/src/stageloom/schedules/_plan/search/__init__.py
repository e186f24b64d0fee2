"""The `auto` schedule: the fastest one found that fits the memory limit."""

from stageloom.schedules._plan.search._driver import search
from stageloom.schedules._plan.search._slack import with_slack

__all__ = ["search", "with_slack"]
