"""One replica's step under a layout, in the simulator's terms."""

from __future__ import annotations

import statistics
from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, NamedTuple

from stageloom.core import UsageError
from stageloom.profiler._network import Cluster, Link, cluster_of, exposed
from stageloom.profiler._plan.groups import Groups
from stageloom.profiler._plan.layout import Layout
from stageloom.profiler._plan.ranks import weakest
from stageloom.profiler._plan.settings import measurement_for
from stageloom.profiler._profile import BlockProfile, Measurement, Profile, Tie
from stageloom.profiler._values import check_count
from stageloom.schedules import BlockCost, Costs, Schedule, Stage

_SHARED_FIELDS = {field.name for field in fields(BlockCost)} & {field.name for field in fields(BlockProfile)}
#: As in `Assumptions`, for a profile that was measured on an accelerator. It is the estimates' fitted one.
_CONTENTION = 0.63


class _Held(NamedTuple):
    """A block's bytes."""

    weights: float
    gradients: float


@dataclass(frozen=True)
class Workload:
    """One replica's step under a layout."""

    profile: Profile
    layout: Layout
    measurement: Measurement
    cluster: Cluster
    microbatches: int

    @classmethod
    def of(cls, profile: Profile, layout: Layout, global_batch: int, sequence_length: int | None) -> Workload:
        if check_count("The global batch", global_batch) <= (layout.data - 1) * layout.micro_batch:
            raise UsageError(
                f"The global batch, {global_batch}, does not give each of {layout.data} data ranks a microbatch."
            )
        cluster, _ = cluster_of(profile.network, layout.devices)
        measurement = measurement_for(profile, layout, profile.sequence_length(sequence_length), cluster)
        layout = replace(layout, sequence_parallel=measurement.setting.sequence_parallel)
        return cls(profile, layout, measurement, cluster, -(-global_batch // (layout.data * layout.micro_batch)))

    @property
    def link(self) -> Link:
        return self.cluster.slowest_link(self.layout.devices)

    @cached_property
    def speeds(self) -> tuple[float, ...]:
        """Of each pipeline rank. A layout takes the first devices, and if it needs more, all are as the slowest."""
        speeds = self.profile.speeds[: self.layout.devices]
        if len(speeds) == self.layout.devices:
            return weakest(speeds, self.layout)
        return (min(speeds, default=1.0),) * self.layout.pipeline

    @property
    def regathers(self) -> bool:
        """Whether a block's weights are whole only around its use. In a pipeline, FSDP keeps them for the step."""
        assumed, layout = self.profile.assumptions, self.layout
        is_by_block = self.profile.is_of_pipeline or bool(assumed and assumed.regathers and layout.pipeline == 1)
        return is_by_block and layout.shard == "weights" and layout.replicas > 1

    @cached_property
    def groups(self) -> Groups:
        return Groups(self.cluster, self.layout, is_megatrons=not self.profile.is_of_pipeline)

    @cached_property
    def kinds(self) -> list[str]:
        return self.profile.kinds

    @cached_property
    def boundary(self) -> float:
        """The bytes of a usual message."""
        return statistics.median_high([self.measurement.kinds[kind].output for kind in self.kinds[:-1]] or [0])

    @property
    def reserved(self) -> float:
        """The libraries' workspaces, the step's microbatches, and room to receive from each neighbour."""
        inputs = self.microbatches * self.measurement.input_bytes
        return self.profile.workspace + inputs + self.boundary * min(2, self.layout.pipeline - 1)

    @cached_property
    def ties(self) -> list[tuple[Tie, list[int]]]:
        """Each tie at this tensor size, with the blocks that hold it."""
        found = []
        for tie in self.profile.ties:
            # A tensor plan may leave a tied table whole.
            whole = (
                0 < tie.gradients <= min((self.measurement.kinds[k].replicated_gradients for k in tie.kinds), default=0)
            )
            ways, kinds = 1 if whole else self.layout.tensor, set(tie.kinds)
            ways *= self.layout.replicas if self.regathers else 1
            share = replace(tie, weights=tie.weights / ways, gradients=tie.gradients / ways)
            found.append((share, [index for index, kind in enumerate(self.kinds) if kind in kinds]))
        return found

    def blocks(self, stages: Sequence[Stage] | None, *, as_reduced: bool = False) -> list[BlockProfile]:
        """As placed and sharded. A weight tied within a rank counts once. With no `stages`, every copy counts.

        It counts on its last holder, whose backward makes its gradient, or `as_reduced`, on the first, which ends it.
        """
        blocks = list(self._as_held)
        if stages is None and self.layout.pipeline > 1:
            return blocks
        ranks = [0] * len(blocks) if stages is None else block_ranks(stages)
        for tie, holders in self.ties:
            keepers = {ranks[index]: index for index in (reversed(holders) if as_reduced else holders)}
            for index in set(holders) - set(keepers.values()):
                blocks[index] = _without(blocks[index], tie)
        return blocks

    @cached_property
    def _as_held(self) -> list[BlockProfile]:
        kinds = {kind: self._with_exchanges(block) for kind, block in self.measurement.kinds.items()}
        if not self.regathers:
            kinds = {kind: self._with_muon(kind, self._sharded(block)) for kind, block in kinds.items()}
            return [kinds[kind] for kind in self.kinds]
        places = list(zip([None, *self.kinds], self.kinds, [*self.kinds[1:], None], strict=False))
        found = {
            (before, kind, after): self._regathered(kind, kinds[kind], kinds.get(before or ""), kinds.get(after or ""))
            for before, kind, after in set(places)
        }
        found = {place: self._with_muon(place[1], block) for place, block in found.items()}
        return [found[place] for place in places]

    def takes_muon(self, kind: str) -> bool:
        return self.profile.about.get("optimizer") == "muon" and kind not in (self.kinds[0], self.kinds[-1])

    def _with_muon(self, kind: str, held: BlockProfile) -> BlockProfile:
        """A stage's ranks share out the matrices, sharded or not. Updates go to their rank and back in 16 bits."""
        if not self.takes_muon(kind):
            return held
        block, layout, groups = self.measurement.kinds[kind], self.layout, self.groups
        share = groups.share(block.gradients, block.expert_gradients)
        stays = block.expert_gradients * (groups.expert_replicas * layout.tensor == 1)
        own = (share * block.gradients - stays) / 2
        if layout.shard == "none":
            traffic = groups.all_reduce(block.gradients / 2, block.expert_gradients / 2) / 2
            traffic += 2 * self.cluster.all_to_all(own, layout.tensor, 1, layout.devices)
        else:
            traffic = 2 * self.cluster.all_to_all(own, layout.replicas * layout.tensor, 1, layout.devices)
        return replace(held, optimizer=block.optimizer * share + traffic * bool(block.gradients))

    @property
    def _contention(self) -> float:
        """A host's cores do the work of its collectives too, so there nothing is hidden."""
        assumed = self.profile.assumptions
        return assumed.contention if assumed else 1 if self.profile.about.get("backend") == "cpu" else _CONTENTION

    def _with_exchanges(self, block: BlockProfile) -> BlockProfile:
        """Each pass sends tokens to their experts and back, and has attention's traffic among the context ranks."""
        if not block.dispatched and not block.attended:
            return block
        tokens, rows = 2 * self.groups.dispatch(block.dispatched), self.groups.attend(block.attended)
        forward = backward = tokens + rows
        if self.groups.is_megatrons:  # Its ring runs beside attention, and in the backward carries gradients too.
            forward = tokens + exposed(rows, block.forward / 2, self._contention)
            backward = tokens + exposed(2 * rows, block.backward_input / 2, self._contention)
        return replace(
            block,
            forward=block.forward + forward,
            backward_input=block.backward_input + backward,
            recompute=block.recompute + forward,
            rebuild=block.rebuild and block.rebuild + forward,
            mlp=block.mlp and replace(block.mlp, seconds=block.mlp.seconds + tokens),
        )

    def _sharded(self, block: BlockProfile) -> BlockProfile:
        """A Pipeline sums a replica's gradients into memory of their own, and FSDP2 keeps its shards apart too."""
        if self.layout.shard == "none" or self.layout.replicas == 1:
            return block
        share = self.groups.share(block.gradients, block.expert_gradients)
        state = share * (block.optimizer_state + block.gradients * self.profile.is_of_pipeline)
        state += (
            self.groups.share(block.weights, block.expert_weights) * block.weights * (self.layout.shard == "weights")
        )
        if self.layout.expert == self.layout.replicas:  # Experts with no replicas keep their gradients where they are.
            state -= block.expert_gradients * self.profile.is_of_pipeline
        return replace(block, optimizer=block.optimizer * share, optimizer_state=state)

    def _regathered(
        self, kind: str, block: BlockProfile, before: BlockProfile | None, after: BlockProfile | None
    ) -> BlockProfile:
        """Each pass gathers the next block's weights while this one runs, and a backward scatters its gradients."""
        groups, backward = self.groups, block.backward_input + block.backward_weight
        gather = groups.all_reduce(block.weights, block.expert_weights) / 2
        sent = trained_weights(block) if groups.is_megatrons else (block.gradients, block.expert_gradients)
        scatter = groups.all_reduce(*sent) / 2
        of_weights = groups.share(block.weights, block.expert_weights)
        of_gradients = groups.share(block.gradients, block.expert_gradients)
        trained = ("gradients", "deferred_gradients", "optimizer", "optimizer_state")
        changed: dict[str, Any] = {name: getattr(block, name) * of_gradients for name in trained}
        own, earlier, later = (self._whole(each) for each in (block, before, after))
        # A block's gradients are still leaving while the one before it makes its own.
        making = own.gradients + later.gradients * (1 + 1 / self.layout.replicas)
        # A W needs weights only for the products of experts, adapters and the head's loss.
        is_fused = (
            "expert" in kind or bool(block.expert_weights) or 2 * block.gradients < block.weights or after is None
        )
        at_once = making * (1 - min(1, block.deferred_gradients / (block.gradients or 1)))
        return replace(
            block,
            forward=block.forward + exposed(gather, block.forward, self._contention),
            backward_input=block.backward_input + exposed(gather + scatter, backward, self._contention),
            transient_forward=block.transient_forward + own.weights + max(own.weights, later.weights),
            transient_input=block.transient_input + own.weights + earlier.weights + at_once,
            transient_backward=block.transient_backward + own.weights + earlier.weights + making,
            transient_weight=block.transient_weight + (own.weights + earlier.weights) * is_fused + making,
            weights=block.weights * of_weights,
            expert_weights=min(block.weights * of_weights, block.expert_weights / groups.expert_replicas),
            expert_gradients=block.expert_gradients / groups.expert_replicas,
            **changed,
        )

    def _whole(self, block: BlockProfile | None) -> _Held:
        """What gathering it adds. Experts with no replicas are whole already."""
        if block is None:
            return _Held(0, 0)
        kept = self.groups.expert_replicas == 1
        return _Held(block.weights - kept * block.expert_weights, block.gradients - kept * block.expert_gradients)

    def costs(self, stages: Sequence[Stage] | None = None) -> Costs:
        blocks = self.blocks(stages)
        priced = {id(block): (kind, block) for kind, block in zip(self.kinds, blocks, strict=True)}
        costs = {key: _cost(kind, block) for key, (kind, block) in priced.items()}
        return Costs(
            blocks=tuple(costs[id(block)] for block in blocks),
            transfer=self.link.transfer(self.boundary),
            message_overhead=self.link.overhead(self.boundary),
            overhead=self.profile.overhead,
            speed=self.speeds if self.profile.speeds else (),
            reserved=self.reserved,
        )

    def costs_under(self, schedule: Schedule) -> Costs:
        """A checkpointed forward is not as long as a plain one. It is scaled so that the sum is as profiled."""
        costs = self.costs(schedule.stages)
        blocks = list(costs.blocks)
        for index, share in enumerate(checkpointed_shares(schedule)):
            block, cost = self.measurement.kinds[self.kinds[index]], blocks[index]
            if share and block.rebuild is not None:
                forward = max(0.0, cost.forward + share * (block.recompute - block.rebuild))
                blocks[index] = replace(cost, forward=forward)
            elif share and block.recompute != cost.forward:
                blocks[index] = replace(cost, forward=(cost.forward + share * block.recompute) / (1 + share))
        return replace(costs, blocks=tuple(blocks))


def trained_weights(block: BlockProfile) -> tuple[float, float]:
    """About their bytes, and the experts' part of those. A gradient is at least as wide as its weight."""
    whole = min(block.weights, block.gradients)
    return whole, min(whole, block.expert_weights, block.expert_gradients)


def block_ranks(stages: Sequence[Stage]) -> list[int]:
    return [rank for start, stop, rank in stages for _ in range(start, stop)]


def checkpointed_shares(schedule: Schedule) -> list[float]:
    """For each block, the share of the microbatches that recompute it."""
    rows = [sorted(row) for row in schedule.recompute] or [[]] * len(schedule.stages)
    return [
        (len(row) - bisect_right(row, offset)) / schedule.microbatches
        for size, row in zip(schedule.split, rows, strict=True)
        for offset in range(size)
    ]


def mean_savings(schedule: Schedule, blocks: Sequence[BlockProfile]) -> list[tuple[float, float]]:
    """For each block, the bytes that its savings free and the seconds that they take, in an average microbatch."""
    found = []
    for stage, (start, stop, _) in enumerate(schedule.stages):
        rows = Counter(schedule.savings[stage]) if schedule.savings else {}
        for offset, block in enumerate(blocks[start:stop]):
            taken = [(each, times) for row, times in rows.items() if row for each in block.savings[: row[offset]]]
            freed = sum(each.bytes * times for each, times in taken)
            seconds = sum((each.seconds + each.weight_seconds) * times for each, times in taken)
            found.append((freed / schedule.microbatches, seconds / schedule.microbatches))
    return found


def _cost(kind: str, block: BlockProfile) -> BlockCost:
    state = block.weights + block.gradients + block.optimizer_state
    return BlockCost(name=kind, state=state, **{name: getattr(block, name) for name in _SHARED_FIELDS})


def _without(block: BlockProfile, tie: Tie) -> BlockProfile:
    rest = max(0.0, 1 - tie.gradients / block.gradients) if block.gradients else 1
    return replace(
        block,
        weights=max(0, block.weights - tie.weights),
        gradients=block.gradients * rest,
        deferred_gradients=max(0, block.deferred_gradients - tie.gradients),
        replicated_gradients=block.replicated_gradients - tie.gradients * (tie.gradients <= block.replicated_gradients),
        optimizer=block.optimizer * rest,
        optimizer_state=block.optimizer_state * rest,
    )
