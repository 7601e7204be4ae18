"""The propensities that a policy would have logged, for many rows at once."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from bandit_worker.columns.kernel import Floats, Ints
from bandit_worker.core.errors import SelectionError
from bandit_worker.decision.chooser import Chooser
from bandit_worker.decision.distribution import ActionDistribution
from bandit_worker.decision.scoring import DRAWS
from bandit_worker.messages.policy import Policy
from bandit_worker.offline.evaluation.features import feature_values
from bandit_worker.offline.evaluation.log import BanditLog
from bandit_worker.offline.evaluation.offers import EVERY_ARM
from bandit_worker.offline.evaluation.ranking import draws_agree, rank_compiled, rank_once

_CELLS = 1 << 19

Propensities = Callable[[Ints], Any]
"""From rows to [row, arm]: each arm's probability at that row's position. Sparse unless the log is dense."""


def table_propensities(log: BanditLog, table: Floats, rows: Ints) -> Any:
    """Where none of the table's arms is eligible, it chooses evenly among those that are."""
    if log.offers.is_unrestricted and log.is_dense:
        return table[log.position[rows]]
    owners, arms = log.offers.pairs(rows)
    shares = table[log.position[rows][owners], arms]
    shares[(np.bincount(owners, shares) == 0)[owners]] = 1
    shares /= np.bincount(owners, shares)[owners]
    cells = sparse.coo_array((shares, (owners, arms)), (len(rows), len(log.arms)))
    return cells.toarray() if log.is_dense else cells.tocsr()


class PolicyPropensities:
    """Equal to what `Selector` logs under the policy."""

    def __init__(self, log: BanditLog, policy: Policy) -> None:
        self._log, self._chooser = log, Chooser(policy)
        self._served = {arm.arm for arm in policy.arms if arm.weight > 0}

    def at(self, rows: Ints) -> Any:
        log, shape = self._log, (len(rows), len(self._log.arms))
        if log.is_dense:
            table = np.zeros(shape)
            for some, arms, found in self._blocks(rows):
                table[some if arms == log.arms else (some[:, None], self._columns(arms))] = found
            return table
        owners, columns, values = [rows[:0]], [rows[:0]], [np.empty(0)]
        for some, arms, found in self._blocks(rows):
            owners.append(some.repeat(len(arms)))
            columns += [self._columns(arms)] * len(some)
            values.append(found.ravel())
        return sparse.csr_array(
            (np.concatenate(values), (np.concatenate(owners), np.concatenate(columns))), shape
        )

    def _columns(self, arms: list[str]) -> Ints:
        return np.fromiter(map(self._log.columns.__getitem__, arms), np.int64, len(arms))

    def _blocks(self, rows: Ints) -> Iterator[tuple[Ints, list[str], Floats]]:
        """Some of the rows, some arms, and their [row, arm] probabilities."""
        positions = self._log.position[rows].astype(np.intp)
        for some, distribution in self._distributions(rows):
            arms = distribution.arms
            found = distribution.propensities(np.minimum(positions[some], len(arms) - 1))
            found[positions[some] >= len(arms)] = 0  # its slate would have been shorter
            yield some, arms, found

    def _distributions(self, rows: Ints) -> Iterator[tuple[Ints, ActionDistribution]]:
        """Each with the rows that are its contexts."""
        log, model = self._log, self._chooser.policy.model
        is_single = np.zeros(len(rows), np.bool_)
        if model and model.effects:
            # An application that has the arms' features names the arms, even if all are eligible.
            is_described = bool(model.arm_features and log.catalogue.versions.width)
            is_single = (log.offers.sets[rows] != EVERY_ARM) | is_described
        for places, find in (
            (np.flatnonzero(is_single), self._by_request),
            (np.flatnonzero(~is_single), self._by_offer),
        ):
            if len(places):
                yield from ((places[some], distribution) for some, distribution in find(rows[places]))

    def _by_offer(self, rows: Ints) -> Iterator[tuple[Ints, ActionDistribution]]:
        log, model = self._log, self._chooser.policy.model
        values = feature_values(log.contexts_at(rows), len(rows), model.features if model else ())
        for number, some in log.by_offer(rows):
            eligible = None if number == EVERY_ARM else self._names(log.offers.of(number))
            with suppress(SelectionError):  # it would have shown nothing
                if model:
                    yield from self._in_batches(some, values, log.position[rows[some]], eligible)
                else:
                    yield some, self._chooser.distribution(None, eligible)

    def _by_request(self, rows: Ints) -> Iterator[tuple[Ints, ActionDistribution]]:
        """As an application asks: with a context, and each eligible arm's features."""
        log, groups = self._log, list(self._log.by_request(rows))
        firsts = rows[[some[0] for some in groups]]
        contexts = log.contexts[firsts].to_dicts() if log.contexts.width else [{}] * len(firsts)
        owners, arms = log.offers.pairs(firsts)
        names = iter(self._names(arms))
        features = map(log.catalogue.mappings.__getitem__, log.catalogue.at(firsts[owners], arms).tolist())
        for some, context, size in zip(groups, contexts, np.bincount(owners).tolist(), strict=True):
            eligible = dict(zip(islice(names, size), islice(features, size), strict=True))
            with suppress(SelectionError):
                yield some, self._chooser.distribution(context, eligible)

    def _names(self, arms: NDArray[Any]) -> list[str]:
        return list(map(self._log.arms.__getitem__, arms.tolist()))

    def _in_batches(
        self, rows: Ints, values: Floats, positions: Ints, eligible: list[str] | None
    ) -> Iterator[tuple[Ints, ActionDistribution]]:
        chooser, scorer = self._chooser, self._chooser.scorer
        assert scorer
        # A batch is ranked down to its lowest position, so like positions go together.
        for batch in _batches(positions.argsort(kind="stable"), scorer.noise.shape[1] * scorer.encoder.size):
            some, length = rows[batch], int(positions[batch[-1]]) + 1
            means, stds = scorer.moments(scorer.encoder.vectors(values.take(some, axis=0)))
            agree = np.zeros(len(some), np.bool_)
            if scorer.is_greedy and not chooser.new_arms(eligible):
                # Each arm that is left out lets one from further down move up.
                left_out = 0 if eligible is None else len(self._served.difference(eligible))
                agree = draws_agree(means, scorer.noise, length + left_out)
            for is_own, rank, draws in ((agree, rank_once, 1), (~agree, rank_compiled, DRAWS)):
                for part in _batches(np.flatnonzero(is_own), 8 * draws * length):
                    moments = means.take(part, axis=0), stds.take(part, axis=0)
                    yield some[part], chooser.for_moments(*moments, eligible, rank)


def _batches(rows: Ints, cells_per_row: int) -> list[Ints]:
    step = max(_CELLS // cells_per_row, 1)
    return [rows[start : start + step] for start in range(0, len(rows), step)]
