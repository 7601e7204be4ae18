"""The propensities that a policy would have logged, for many rows at once."""

from typing import Protocol

import numpy as np

from bandit_worker.columns.kernel import Floats, Ints, inlined, kernel
from bandit_worker.contextual.scoring import DRAWS, TIE_BREAK, Scorer
from bandit_worker.evaluation.features import feature_values
from bandit_worker.evaluation.log import Log
from bandit_worker.messages.policy import Policy
from bandit_worker.serving.chooser import Chooser
from bandit_worker.serving.lottery import Lottery

_CELLS = 1 << 20


class Chances(Protocol):
    def at(self, rows: Ints) -> Floats:
        """[row, arm] The probability of each of the log's arms at that row's position."""


class TableChances:
    """Fixed for each position. Where none of its arms is eligible, it chooses evenly among those that are."""

    def __init__(self, log: Log, table: Floats) -> None:
        self._log, self._table = log, table

    def at(self, rows: Ints) -> Floats:
        chances: Floats = self._table[self._log.position[rows]]
        for eligible, some in self._log.by_eligible(rows):
            if eligible is not None and (allowed := np.isin(self._log.arms, eligible)).any():
                kept = chances[some] * allowed
                kept[~kept.any(axis=1)] = allowed
                chances[some] = kept / kept.sum(axis=1, keepdims=True)
        return chances


class PolicyChances:
    """Equal to what `Selector` logs under the policy."""

    def __init__(self, log: Log, policy: Policy) -> None:
        self._log, self._policy, self._chooser = log, policy, Chooser(policy)
        self._served = [arm.arm for arm in policy.arms if arm.weight > 0]
        model = policy.model
        has_no_pins = model and [arm.arm for arm in model.arms] == self._served
        self._scorer = Scorer(model, seed=abs(policy.version)) if model and has_no_pins else None

    def at(self, rows: Ints) -> Floats:
        log = self._log
        chances = np.zeros((len(rows), len(log.arms)))
        for eligible, some in log.by_eligible(rows):
            allowed = set(self._served if eligible is None else eligible)
            if not (pool := [at for at, arm in enumerate(self._served) if arm in allowed]):
                continue
            columns = [log.columns[self._served[at]] for at in pool]
            some = some[log.position[rows[some]] < len(pool)]
            if len(some):
                chances[some[:, None], columns] = self._within(rows[some], eligible, np.array(pool))
        return chances

    def _within(self, rows: Ints, eligible: list[str] | None, pool: Ints) -> Floats:
        log = self._log
        if self._scorer:
            step = max(_CELLS // (len(self._served) * self._scorer.encoder.size), 1)
            pieces = [
                self._scored(self._scorer, rows[at : at + step], pool) for at in range(0, len(rows), step)
            ]
            return np.concatenate(pieces)
        if self._policy.model is None:
            return self._by_position(self._chooser.lottery(None, eligible)).take(log.position[rows], axis=0)
        contexts = log.contexts_at(rows).to_dicts() or [{}] * len(rows)
        lotteries = (self._chooser.lottery(context, eligible) for context in contexts)
        return np.array(
            [self._by_position(each)[at] for each, at in zip(lotteries, log.position[rows], strict=True)]
        )

    def _by_position(self, lottery: Lottery) -> Floats:
        return lottery.chances(min(self._log.positions, len(lottery.arms)))

    def _scored(self, scorer: Scorer, rows: Ints, pool: Ints) -> Floats:
        model, uniform = self._policy.model, self._policy.uniform_share
        assert model
        values = feature_values(self._log.contexts_at(rows), len(rows), model.features)
        centres, widths = (
            np.ascontiguousarray(each[:, pool]) for each in scorer.beliefs(scorer.encoder.vectors(values))
        )
        noise = np.ascontiguousarray(scorer.draws(np.zeros(len(pool)), np.ones(len(pool)), pool))
        positions, chances = self._log.position[rows].astype(np.int64), np.zeros(centres.shape)
        length = int(positions.max()) + 1
        scratch = (np.empty((DRAWS, length), np.int64), np.empty(length), np.empty(len(pool)))
        _place(centres, widths, noise, positions, chances, *scratch)
        return (1 - uniform) * chances + uniform / len(pool)


@inlined
def _rank(centres: Floats, widths: Floats, noise: Floats, last: int, top: Ints, best: Floats) -> None:
    """Fill `top` with each draw's arms, from the first place to the `last`."""
    least_width = 1e-100
    for arm in range(len(centres)):
        least_width = max(least_width, abs(centres[arm]))
    least_width *= TIE_BREAK
    for draw in range(len(noise)):
        for place in range(last + 1):
            best[place], top[draw, place] = -np.inf, place
        for arm in range(len(centres)):
            score, place = centres[arm] + max(widths[arm], least_width) * noise[draw, arm], last
            if score > best[last]:
                while place and score > best[place - 1]:
                    best[place], top[draw, place] = best[place - 1], top[draw, place - 1]
                    place -= 1
                best[place], top[draw, place] = score, arm


@inlined
def _first_place(centres: Floats, widths: Floats, is_drawn: bool, top: Ints, shares: Floats) -> None:
    """Each winner's share is split among the arms that are equal to it."""
    leader = 0
    for arm in range(len(centres)):
        shares[arm] = 0
        if centres[arm] > centres[leader]:
            leader = arm
    draws = len(top) if is_drawn else 1
    for draw in range(draws):
        winner, equals = top[draw, 0] if is_drawn else leader, 0
        for arm in range(len(centres)):
            equals += (centres[arm] == centres[winner]) & (widths[arm] == widths[winner])
        for arm in range(len(centres) if equals > 1 else 0):
            if centres[arm] == centres[winner] and widths[arm] == widths[winner]:
                shares[arm] += 1 / (equals * draws)
        if equals == 1:
            shares[winner] += 1 / draws


@inlined
def _place_without_ties(centres: Floats, position: int, margin: float, chances: Floats, left: Floats) -> bool:
    """Where the scores down to this position are too far apart for any tie-break, every draw agrees."""
    largest, placed, score = 1e-100, 0, np.inf
    for arm in range(len(centres)):
        left[arm], largest = centres[arm], max(largest, abs(centres[arm]))
    for place in range(position + 2):
        leader = 0
        for arm in range(len(left)):
            if left[arm] > left[leader]:
                leader = arm
        if score - left[leader] <= margin * largest:
            return False
        placed, score, left[leader] = leader if place == position else placed, left[leader], -np.inf
    chances[placed] = 1
    return True


@kernel
def _place(
    centres: Floats,
    widths: Floats,
    noise: Floats,
    positions: Ints,
    chances: Floats,
    top: Ints,
    best: Floats,
    shares: Floats,
) -> None:
    """`Lottery`'s rule for each row, without its uniform part."""
    margin = 0.0
    for draw in noise:
        for each in draw:
            margin = max(margin, 2 * TIE_BREAK * abs(each))
    for row in range(len(centres)):
        position, is_drawn = positions[row], False
        for width in widths[row]:
            is_drawn |= width > 0
        if not is_drawn and _place_without_ties(centres[row], position, margin, chances[row], shares):
            continue
        if position or is_drawn:
            _rank(centres[row], widths[row], noise, position, top, best)
        _first_place(centres[row], widths[row], is_drawn, top, shares if position else chances[row])
        for draw in range(len(top) if position else 0):
            passed = 0.0
            for place in range(position):
                passed = min(passed + shares[top[draw, place]], 1.0)
            chances[row, top[draw, position - 1]] += (1 - passed) / len(top)
            chances[row, top[draw, position]] += passed / len(top)
