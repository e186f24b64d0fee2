"""Which of the ranks that hold the same state keep it in their snapshots."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import TypeVar

Key = TypeVar("Key", bound=Hashable)


def choose_owners(
    holders: Mapping[Key, Sequence[int]], sizes: Mapping[Key, int], hosts: Sequence[str]
) -> dict[Key, tuple[int, ...]]:
    """One on each host that holds it, so that a restart reads only local memory, and any host can stand in for another.

    The first writes it to a checkpoint. Both the copying and the writing are spread evenly.
    """
    kept: Counter[int] = Counter()
    written: Counter[int] = Counter()
    owners = {}
    # What has one holder is placed first, and then the largest.
    for key in sorted(holders, key=lambda key: (len(holders[key]) > 1, -sizes[key])):
        by_host = defaultdict(list)
        for rank in holders[key]:
            by_host[hosts[rank]].append(rank)
        chosen = [min(ranks, key=kept.__getitem__) for ranks in by_host.values()]
        writer = min(chosen, key=written.__getitem__)
        kept.update(dict.fromkeys(chosen, sizes[key]))
        written[writer] += sizes[key]
        owners[key] = (writer, *(rank for rank in chosen if rank != writer))
    return owners
