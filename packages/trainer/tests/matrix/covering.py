"""A covering array: few rows, among which every two levels of every two features meet."""

import random
from itertools import combinations, product

from packages.trainer.tests.matrix.features import REFUSALS, ranks, refusals

_CANDIDATES = 12
#: No pair needs more, and each rank costs as much as a row.
_MOST_RANKS = 4


def every_pair(features):
    return [
        frozenset({(first, one), (second, other)})
        for first, second in combinations(features, 2)
        for one, other in product(features[first], features[second])
    ]


def pairs_in(row):
    return set(map(frozenset, combinations(row.items(), 2)))


def cover(features, seed):
    """The rows to run, and a row to be refused for each pair that no meaningful row has."""
    generator, meaningful = random.Random(seed), _meaningful(features)
    possible = [pair for pair in every_pair(features) if any(_agrees(each, pair) for each in meaningful)]
    missing, rows = dict.fromkeys(possible), []
    while missing:
        candidates = (_row(features, meaningful, missing, generator) for _ in range(_CANDIDATES))
        rows.append(max(candidates, key=lambda row: len(pairs_in(row) & missing.keys()) / (4 + ranks(row))))
        for pair in pairs_in(rows[-1]):
            missing.pop(pair, None)
    plain, known = {feature: levels[0] for feature, levels in features.items()}, set(possible)
    return rows, [_least_wrong(plain, meaningful, pair) for pair in every_pair(features) if pair not in known]


def _meaningful(features):
    """Every choice that is not refused, among the features that refusals name."""
    named = [feature for feature in features if any(feature in rule for rule, _ in REFUSALS)]
    choices = (dict(zip(named, levels, strict=True)) for levels in product(*map(features.get, named)))
    return [choice for choice in choices if not refusals(choice)]


def _agrees(choice, levels):
    return all(choice.get(feature, level) == level for feature, level in levels)


def _row(features, meaningful, missing, generator):
    """From a missing pair, each further feature gets the level that adds the most."""
    row = dict(sorted(generator.choice(list(missing)[:50])))
    for feature in generator.sample(list(features), len(features)):
        meaningful = (
            [choice for choice in meaningful if _agrees(choice, row.items())]
            if feature in meaningful[0]
            else meaningful
        )
        if feature not in row:
            levels = [
                level
                for level in generator.sample(features[feature], len(features[feature]))
                if any(choice.get(feature, level) == level for choice in meaningful)
                and ranks({"pipeline": 1, "tensor": 1, "replicas": "one", **row, feature: level}) <= _MOST_RANKS
            ]
            gains = [sum(frozenset({(feature, level), each}) in missing for each in row.items()) for level in levels]
            row[feature] = levels[gains.index(max(gains))]
    return {feature: row[feature] for feature in features}


def _least_wrong(plain, meaningful, pair):
    return min(({**plain, **choice, **dict(pair)} for choice in meaningful), key=lambda row: len(refusals(row)))
