"""The `auto` schedule: the fastest one found that fits the memory limit.

1. Placements: loops over the ranks, zigzags and mixtures are balanced by a fluid model (`_placements`, `_estimate`).
2. A list scheduler turns a placement and a dispatch rule into an order and its recomputation (`_dispatch`, `_rule`).
3. Successive halving improves the placements and their rules, and drops the slower half each round (`_halving`).
4. Annealing changes the best orders one operation at a time (`_anneal`, `_moves`).
5. The named schedules compete with the result, and one that wins is annealed in turn (`_named`).

The budget counts work and not seconds, so the answer does not depend on the machine.
"""

from stageloom.schedules._plan.search._auto import auto, peak_of_1f1b, with_slack
from stageloom.schedules._plan.search._driver import search
from stageloom.schedules._plan.search._problem import priced

__all__ = ["auto", "peak_of_1f1b", "priced", "search", "with_slack"]
