"""Successive halving: placements climb side by side, and the slower half is dropped after every round."""

from __future__ import annotations

import math
import random
from collections.abc import Sequence

from stageloom.schedules._plan.schedule import Placement
from stageloom.schedules._plan.search._anneal import SWEEP_COST, Result, anneal, tidy
from stageloom.schedules._plan.search._dispatch import Run, dispatch
from stageloom.schedules._plan.search._estimate import Estimator
from stageloom.schedules._plan.search._layout import Layout, Problem
from stageloom.schedules._plan.search._placements import is_allowed, neighbour
from stageloom.schedules._plan.search._policy import Policy, mutate, openings, tweak

#: The share of a climber's tries that change the placement, and at most that tweak the policy among the rest.
_MOVES, _TWEAKS = 0.5, 0.6
#: A changed placement is scheduled only if its estimate is no worse than this.
_PLAUSIBLE = 1.025
#: A little tolerance for worse runs keeps a lucky one from ending the climb.
_DRIFT = 0.001
#: The share of each round that goes to annealing, and of the whole that goes to annealing the winner.
_POLISH, _FINAL = 0.2, 0.08
#: Annealing a fresh run gains most of what it can in this many sweeps.
_SWEEPS = 8
#: The race admits one placement for each this many runs that it can afford.
_RUNS_EACH = 80

#: A placement, and the policy to start it from if one is known.
Entry = tuple[Placement, Policy | None]


class Climber:
    """A placement and a policy, which improve by trial and error."""

    def __init__(self, race: Race, placement: Placement, policy: Policy | None) -> None:
        self.race = race
        self.estimate = race.estimator.best(placement)
        self.untried = [policy] if policy else openings(self.estimate.depth)[::-1]
        self.current = self.leader = dispatch(Layout(race.problem, placement), self.untried.pop())
        self.polished: Run | None = None
        self.result: Result | None = None

    def climb(self, work: float, others: Sequence[Climber], late: float) -> None:
        """`late` runs from 0 to 1 over the race. Small, local changes pay once the large ones are made."""
        problem, rng = self.race.problem, self.race.rng
        until = problem.spent + work
        while problem.spent < until and self.leader.time > self.race.bound:
            problem.spent += 10
            layout, policy = self.current.layout, self.current.policy
            stuck = self.current.time <= layout.lower_bound * (1 + 1e-9)
            if self.untried:
                self._try(layout, self.untried.pop())
            elif self.race.may_move and rng.random() < (0.8 if stuck else _MOVES):
                self._move()
            elif rng.random() < _TWEAKS * late:
                self._try(layout, tweak(policy, len(layout.stages), problem.microbatches, rng))
            elif rng.random() < 0.1:
                self._try(layout, rng.choice(others).leader.policy._replace(tweaks=()))
            else:
                self._try(layout, mutate(policy, rng))

    def _move(self) -> None:
        race, old = self.race, self.current.layout.stages
        pressure = self.current.pressure if race.rng.random() < 0.6 else self.estimate.ranks
        placement = neighbour(old, pressure, race.rng, reroute=True)
        if placement == old or not is_allowed(race.problem, len(placement)):
            return
        estimate = race.estimator.at(placement, self.estimate.depth)
        if estimate.time <= self.estimate.time * _PLAUSIBLE:
            layout = Layout(race.problem, placement)
            if layout.lower_bound <= self.current.score and self._try(layout, self.current.policy):
                self.estimate = estimate

    def _try(self, layout: Layout, policy: Policy) -> bool:
        run = dispatch(layout, policy)
        if run.score > self.current.score * (1 - _DRIFT * math.log(1 - self.race.rng.random())):
            return False
        self.current = run
        if run.score < self.leader.score:
            self.leader = run
        return True

    def trim(self) -> None:
        """Look for as fast a run with fewer microbatches in flight, or fewer operations."""
        layout, policy = self.leader.layout, self.leader.policy
        for share in (0.8, 0.6, 0.4, 0):
            self._try(layout, policy._replace(depth=share * policy.depth, headroom=1))
        self._try(layout, self.leader.policy._replace(backlog=-1))

    def polish(self, sweeps: int) -> None:
        """Anneal the best run, or if that is done already, the latest."""
        run = self.current if self.polished is self.leader else self.leader
        self.polished = self.leader
        self.keep(anneal(run.draft(), sweeps, self.race.rng))

    def keep(self, result: Result | None) -> None:
        if result:
            self.race.results.insert(0, result)
            self.race.results.sort(key=lambda other: other.score)
            del self.race.results[3:]
            if self.result is None or result.score < self.result.score:
                self.result = result

    def sweeps_in(self, work: float) -> int:
        """How many sweeps the work pays for, after the one that only replays."""
        return max(0, int(work / (30 + SWEEP_COST * sum(map(len, self.leader.rows)))) - 1)


class Race:
    """Shares the work out among climbers, and stops early if one reaches `bound`."""

    def __init__(self, estimator: Estimator, rng: random.Random, bound: float, may_move: bool) -> None:
        self.problem: Problem = estimator.problem
        self.estimator, self.rng, self.bound, self.may_move = estimator, rng, bound * (1 + 1e-9), may_move
        #: The best drafts that fit, best first.
        self.results: list[Result] = []
        self.climbers: list[Climber] = []

    @property
    def is_settled(self) -> bool:
        return bool(self.results) and self.results[0].time <= self.bound

    def run(self, entries: Sequence[Entry], work: float) -> None:
        """Spend about `work` on the entries, which come likeliest first."""
        problem = self.problem
        end = problem.spent + work
        climbers = self.climbers = self._admit(entries, work)
        rounds = max(3, math.ceil(math.log2(len(climbers))))
        for done in range(rounds):
            share = (end - _FINAL * work - problem.spent) / (rounds - done) / len(climbers)
            self._round(climbers, share, late=done / (rounds - 1))
            del climbers[max(2, math.ceil(len(climbers) / 2)) :]
        self._finish(climbers[0], end, work / 10)

    def _finish(self, best: Climber, end: float, tidying: float) -> None:
        problem = self.problem
        if best.polished is not best.leader and not self.is_settled:
            best.polish(min(60, best.sweeps_in(end - problem.spent)))
        while best.result and not self.is_settled and (sweeps := best.sweeps_in(end - problem.spent)) > 1:
            best.keep(anneal(best.result.draft.copy(), min(sweeps, 60), self.rng, self.rng.choice((1, 2, 4))))
        if best.result:
            best.keep(tidy(best.result, min(16, best.sweeps_in(tidying)), self.rng))

    def _admit(self, entries: Sequence[Entry], work: float) -> list[Climber]:
        """As many as can have a few tries each in the first round."""
        climbers: list[Climber] = []
        for placement, policy in entries:
            work -= _RUNS_EACH * 3 * len(placement) * self.problem.microbatches
            if work < 0 and len(climbers) > 2:
                break
            climbers.append(Climber(self, placement, policy))
            if climbers[-1].leader.time <= self.bound:
                break
        return climbers

    def _round(self, climbers: list[Climber], share: float, late: float) -> None:
        # Annealing helps some runs more than others, so it takes part in the ranking as soon as it is affordable.
        polishing = min(climber.sweeps_in(_POLISH * share) for climber in climbers) >= 4
        for climber in climbers:
            turns = max(1, climber.sweeps_in(_POLISH * share) // _SWEEPS)
            for _ in range(turns):
                if self.is_settled:
                    break
                climber.climb(share / turns * (1 - _POLISH * polishing), climbers, late)
                if climber.leader.time <= self.bound:
                    climber.trim()
                    climber.polish(3)
                elif polishing:
                    climber.polish(climber.sweeps_in(_POLISH * share / turns))
        if polishing:
            climbers.sort(
                key=lambda climber: (climber.result.score if climber.result else math.inf, climber.leader.score)
            )
        else:
            climbers.sort(key=lambda climber: climber.leader.score)
