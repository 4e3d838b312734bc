"""Picks the options that tuning times, and attributes each launch's time to a decision."""

from collections import defaultdict
from collections.abc import Sequence, Set

from graphdsl.compiler.target import Decision, Option

_MOST_CANDIDATES = 12
_RANKS_PER_DIFFERENCE = 8
"""How many places in the ranking one more differing parameter is worth."""
_MOST_DIFFERENCES = 4

Launch = tuple[str, tuple[str, ...]]
"""A kernel's anchor and its operators."""


def shortlist(options: Sequence[Option]) -> list[Option]:
    """Return the options to time against the default, which is the first.

    They are picked greedily, for a good rank and for differing from those already picked. All
    skip zeros if the default does, since sample inputs cannot show where real ones have theirs.
    """
    options = [x for x in options if x.tile.skips_zeros == options[0].tile.skips_zeros]
    picked = [options[0]]
    reach = _MOST_CANDIDATES + _RANKS_PER_DIFFERENCE * _MOST_DIFFERENCES
    ranks = {option: rank for rank, option in enumerate(options[:reach]) if rank}
    # The ranking is least reliable between forms, so the best of each is always tried.
    for option in options:
        if all(option.form != other.form for other in picked):
            picked.append(option)
            ranks.pop(option, None)

    def score(option: Option) -> int:
        novelty = min(_MOST_DIFFERENCES, *(_differences(option, other) for other in picked))
        return novelty * _RANKS_PER_DIFFERENCE - ranks[option]

    while ranks and len(picked) <= _MOST_CANDIDATES:
        picked.append(best := max(ranks, key=score))
        del ranks[best]
    return picked[1:]


def time_shares(
    launches: Sequence[Launch], others: Sequence[Launch], decisions: Sequence[Decision]
) -> dict[str, list[float]]:
    """Return the fraction of each launch's time that is charged to each decision, by its key.

    `others` are the launches of the plan that this one is compared with. An operator is charged
    for the kernels that it anchors, such as the sum after split-K, and for any that do work which
    it fuses in either plan. So an option that loses a fusion pays for the extra kernel.
    """
    keys: defaultdict[str, set[str]] = defaultdict(set)
    for decision in decisions:
        keys[decision.operator].add(decision.key)
    here, there = _fused_into(launches, keys.keys()), _fused_into(others, keys.keys())
    shares = {decision.key: [0.0] * len(launches) for decision in decisions}
    for number, (anchor, operators) in enumerate(launches):
        dropped = [x for x in keys if (there[x] - here[x]).intersection(operators)]
        sharing = [x for x in keys if here[x].intersection(operators)]
        payers = [anchor] if anchor in keys else dropped or sharing
        for payer in payers:
            for key in keys[payer]:
                shares[key][number] += 1 / len(payers)
    return shares


def _fused_into(launches: Sequence[Launch], anchors: Set[str]) -> dict[str, set[str]]:
    fused: dict[str, set[str]] = {anchor: set() for anchor in anchors}
    for anchor, operators in launches:
        if anchor in fused:
            fused[anchor].update(operators)
    return fused


def _differences(a: Option, b: Option) -> int:
    return sum(x != y for x, y in zip(a.name.split(), b.name.split(), strict=False))
