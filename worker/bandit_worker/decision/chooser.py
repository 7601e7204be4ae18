"""One policy, made ready to decide."""

from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cache, cached_property, partial
from typing import Any

import numpy as np

from bandit_worker.core.errors import SelectionError
from bandit_worker.core.limits import MAX_NAME_LENGTH, MAX_POSITION
from bandit_worker.decision.distribution import ActionDistribution
from bandit_worker.decision.encoding import Floats
from bandit_worker.decision.propensities import Rankings, with_pins
from bandit_worker.decision.scoring import DRAWS, Columns, Ranker, Scorer, rank_draws, top_arms
from bandit_worker.messages.policy import WITHDRAWN, ArmPolicy, ArmStatus, Policy

_MOST_CACHED = 256
_SHORTLIST, _HIGH_DRAW = 48, 2.5
_TABLE_CELLS, _FEWEST_RANKINGS, _MOST_RANKINGS = 100_000, 64, 1024
# Below this, the eligible arms' weights are mostly the floor, and no longer say which of them is best.
_LEAST_INFORMATIVE_SHARE = 0.05

_Parts = tuple[Floats, Callable[[int], Rankings]]
_Posterior = tuple[Any, ...]
"""Its family and parameters. The garbage collector soon stops looking at a plain tuple."""


def uniform_distribution(arms: list[str], holdout: float = 0.0) -> ActionDistribution:
    shares = np.full((1, len(arms)), 1 / len(arms))
    return ActionDistribution(arms, shares, lambda length: np.arange(length)[:, None, None], 1.0, holdout)


class Chooser:
    """Safe across threads: all that it caches is the same whoever works it out."""

    def __init__(self, policy: Policy, arms: Iterable[ArmPolicy] | None = None) -> None:
        """`arms` stand in for the policy's. None of them is kept."""
        self.head = policy
        """The policy, perhaps without its long lists."""
        self.statuses: dict[str, ArmStatus | None] = {}
        """None where the policy does not say, since the default only echoes the weight."""
        self._names, self._weights, self._scores = list[str](), list[float](), list[float | None]()
        self._not_new, posteriors = set[str](), list[_Posterior]()
        for arm in policy.arms if arms is None else arms:
            self.statuses[arm.arm] = arm.status if "status" in arm.model_fields_set else None
            if arm.status not in ("new", "retired"):
                self._not_new.add(arm.arm)
            if arm.weight > 0:
                self._names.append(arm.arm)
                self._weights.append(arm.weight)
                self._scores.append(arm.score)
                posteriors.append(tuple(vars(arm.posterior).values()))
        self.awaits_arms = not self._names and policy.new_arm_share is not None
        """Whether it can choose only among the arms that a request brings."""
        self._places = {name: place for place, name in enumerate(self._names)}
        weights = np.array(self._weights)
        shares = (weights - policy.uniform_share / max(len(weights), 1)).clip(0)
        self._shares = shares / shares.sum() if shares.sum() > 1e-12 else weights
        self._cache: dict[frozenset[str] | None, ActionDistribution] = {}
        # Not a method: a distribution that pointed back here would keep old policies until a collection.
        self._score_table = cache(partial(_score_table, self._scores, posteriors, abs(policy.version)))
        self._own_uses = 0
        model, self._pinned = policy.model, set(policy.model.pinned if policy.model else ())
        free = [name for name in self._names if name not in self._pinned]
        self.scorer = Scorer(model, abs(policy.version), free) if model else None
        # For each served arm its column in the model, or -1 if it is pinned.
        columns = {arm: column for column, arm in enumerate(self.scorer.arms if self.scorer else ())}
        self._columns = np.array([columns.get(name, -1) for name in self._names], np.intp)
        self._is_model_whole = list(columns) == self._names
        self._withdrawn = {name for name, status in self.statuses.items() if status in WITHDRAWN}

    @cached_property
    def policy(self) -> Policy:
        return self.head

    def prepare_like(self, earlier: "Chooser") -> None:
        """Work out now what the earlier one was asked for, so that no decision waits for it."""
        if self._names and sum(earlier._score_table.cache_info()[:2]) > earlier._own_uses:
            self._score_table()
            self._own_uses = 1

    def distribution(
        self, context: Mapping[str, object] | None, eligible: Collection[str] | None
    ) -> ActionDistribution:
        """`eligible` may be a mapping from each arm to its features."""
        if scorer := self.scorer:
            vectors = scorer.encoder.vectors(scorer.encoder.values(context or {}))
            if scorer.effects and eligible is not None:
                return self._among_offered(scorer, vectors, eligible)
            return self.for_moments(*scorer.moments(vectors), eligible)
        key = None if eligible is None else frozenset(eligible)
        if (found := self._cache.get(key)) is None:
            if len(self._cache) >= _MOST_CACHED:
                self._cache.clear()
            found = self._cache[key] = self._among(eligible, self._without_context)
        return found

    def for_moments(
        self, means: Floats, stds: Floats, eligible: Collection[str] | None, rank: Ranker = rank_draws
    ) -> ActionDistribution:
        """For a batch of contexts, from their `Scorer.moments`."""
        return self._among(eligible, partial(self._with_context, means, stds, rank))

    def new_arms(self, eligible: Collection[str] | None) -> list[str]:
        """The eligible arms that the policy knows too little of. They are explored, if it allows that."""
        if eligible is None or self.head.new_arm_share is None or self._not_new.issuperset(eligible):
            return []
        return sorted(arm for arm in set(eligible) - self._not_new if 0 < len(arm) <= MAX_NAME_LENGTH)

    def _among(
        self, eligible: Collection[str] | None, rule: Callable[[Columns], _Parts]
    ) -> ActionDistribution:
        policy, pool, names, new = self.head, None, self._names, self.new_arms(eligible)
        if eligible is not None:
            places = sorted({self._places[arm] for arm in eligible if arm in self._places})
            pool, names = np.array(places, np.intp), [names[place] for place in places]
        if new and not names:
            return uniform_distribution(new, policy.holdout)
        if not names and policy.state in ("frozen", "shipped"):  # a hold must not leave a request unserved
            names = sorted({arm for arm in eligible or () if self.statuses.get(arm) in ("serving", "new")})
            if names:
                return uniform_distribution(names, policy.holdout)
        if not names:
            raise self._nothing_to_serve()
        uniform = policy.uniform_share
        made = ActionDistribution(names, *rule(pool), uniform, min(policy.holdout, uniform))
        if not self.scorer and len(names) == len(self._names):
            made.weights = self._weights
        return made.with_new_arms(new, policy.new_arm_share or 0, abs(policy.version)) if new else made

    def _among_offered(
        self, scorer: Scorer, vectors: Floats, eligible: Collection[str]
    ) -> ActionDistribution:
        """Each is scored, whether or not the policy knows it."""
        policy, offered = self.head, set(eligible)
        assert scorer.effects
        if policy.new_arm_share is None:
            names = sorted(offered.intersection(self._names))
        else:
            names = sorted(offered - self._withdrawn)
            if names and (not names[0] or max(map(len, names)) > MAX_NAME_LENGTH):
                names = [name for name in names if 0 < len(name) <= MAX_NAME_LENGTH]
        if not names:
            raise self._nothing_to_serve()
        pins = self._pinned.intersection(names).intersection(self._names) if self._pinned else ()
        free = [name for name in names if name not in pins] if pins else names
        arms = scorer.effects.of_arms(free, eligible if isinstance(eligible, Mapping) else None)
        shares, rank = _shortlisted(scorer, *scorer.moments(vectors, arms))
        if pins:
            shares_of_pins = [self._shares[self._places[name]] if name in pins else 0 for name in names]
            is_free = np.array([name not in pins for name in names])
            shares, rank = _beside_pins(np.array(shares_of_pins), is_free, shares, rank)
        uniform = policy.uniform_share
        return ActionDistribution(names, shares, rank, uniform, min(policy.holdout, uniform))

    def _nothing_to_serve(self) -> SelectionError:
        return SelectionError(
            f"None of the eligible arms may be served in {self.head.experiment!r}. "
            f"It serves {', '.join(self._names[:20])}."
        )

    def _without_context(self, pool: Columns) -> _Parts:
        pool = np.arange(len(self._names)) if pool is None else pool
        shares, table = self._shares[pool], self._score_table
        if shares.sum() < _LEAST_INFORMATIVE_SHARE:
            scores = np.array([[self._scores[place] for place in pool]], np.float64)
            scores = table()[:, pool] if np.isnan(scores).any() else scores
            shares = (scores == scores.max(axis=1, keepdims=True)).sum(axis=0).astype(np.float64)
        return shares[None] / shares.sum(), lambda length: top_arms(table().take(pool, 1)[None], length)

    def _with_context(self, means: Floats, stds: Floats, rank: Ranker, pool: Columns) -> _Parts:
        scorer = self.scorer
        assert scorer
        if pool is None and self._is_model_whole:
            return _scored(scorer, means, stds, None, rank)
        pool = np.arange(len(self._names)) if pool is None else pool
        is_free = self._columns[pool] >= 0
        columns = self._columns[pool][is_free]
        parts = _scored(scorer, means.take(columns, axis=1), stds.take(columns, axis=1), columns, rank)
        return parts if len(columns) == len(pool) else _beside_pins(self._shares[pool], is_free, *parts)


def _scored(scorer: Scorer, means: Floats, stds: Floats, columns: Columns, rank: Ranker) -> _Parts:
    shares = scorer.shares(means, stds, columns, rank) if means.size else means
    return shares, partial(scorer.rankings, means, stds, columns, rank)


def _shortlisted(scorer: Scorer, means: Floats, stds: Floats) -> _Parts:
    """For one context. Only those are ranked by draws that a high one could bring to the top."""
    if (count := means.shape[1]) <= _SHORTLIST:
        return _scored(scorer, means, stds, None, rank_draws)
    # With some noise, so that it favours none of many equal arms.
    doubts = stds[0] * (scorer.noise.take(np.arange(count), mode="wrap") / 4 - _HIGH_DRAW) - means[0]

    def best(size: int) -> tuple[Any, Floats, Floats]:
        places = np.sort(doubts.argpartition(min(size, count - 1))[:size])
        return places, means.take(places, axis=1), stds.take(places, axis=1)

    first, shares = best(_SHORTLIST), np.zeros(means.shape)
    shares[0, first[0]] = scorer.shares(first[1], first[2], None, rank_draws)

    def rank(length: int) -> Rankings:
        places, *moments = first if 2 * length <= _SHORTLIST else best(min(2 * length, MAX_POSITION))
        return np.asarray(places.take(scorer.rankings(moments[0], moments[1], None, rank_draws, length)))

    return shares, rank


def _beside_pins(pins: Floats, is_free: Any, shares: Floats, rank: Callable[[int], Rankings]) -> _Parts:
    """From the free arms' parts. In a ranking, the pinned ones come last."""
    free = shares.shape[1]

    def pins_last(length: int) -> Rankings:
        top = np.tile(np.arange(length)[:, None, None], (1, len(shares), DRAWS))
        if free:
            top[:free] = rank(min(length, free))
        return np.argsort(~is_free, kind="stable")[top]

    return with_pins(pins, is_free, shares), pins_last


def _score_table(scores: list[float | None], posteriors: list[_Posterior], seed: int) -> Floats:
    """[ranking, arm] draws, the same in every process that holds this version."""
    rng = np.random.default_rng(seed)
    size = int(np.clip(_TABLE_CELLS // len(scores), _FEWEST_RANKINGS, _MOST_RANKINGS))
    if None not in scores:
        _, ranks = np.unique(np.array(scores), return_inverse=True)
        return np.asarray(ranks + rng.random((size, len(ranks))))
    table = np.empty((size, len(posteriors)))
    for column, posterior in enumerate(posteriors):
        table[:, column] = _draws(posterior, rng, size)
    return table


def _draws(posterior: _Posterior, rng: np.random.Generator, size: int) -> Floats:
    match posterior:
        case "beta", alpha, beta:
            return rng.beta(alpha, beta, size)
        case "gamma", shape, rate:
            return rng.gamma(shape, 1 / rate, size)
    _, location, scale, degrees_of_freedom = posterior
    return np.asarray(location + scale * rng.standard_t(degrees_of_freedom, size))
