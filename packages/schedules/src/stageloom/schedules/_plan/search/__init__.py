"""The `auto` schedule: the fastest one found that fits the memory limit."""

from stageloom.schedules._plan.search._auto import auto, peak_of_1f1b, with_slack
from stageloom.schedules._plan.search._driver import search
from stageloom.schedules._plan.search._problem import priced

__all__ = ["auto", "peak_of_1f1b", "priced", "search", "with_slack"]
