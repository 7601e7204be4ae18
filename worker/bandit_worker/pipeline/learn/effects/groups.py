"""The groups of a sample's rows: all arms, each entry of the arms' features, each arm, and each epoch."""

import numpy as np

from bandit_worker.bandits.models.effects.design import COMMON, Design
from bandit_worker.columns.kernel import Floats, Ints
from bandit_worker.decision.effects import memberships
from bandit_worker.messages.model import NumberFeature
from bandit_worker.pipeline.learn.effects.vocabulary import Vocabulary

_MOST_WIDE_COEFFICIENTS, _FEW_ARMS, _FEWEST_REWARDS = 8_000, 64, 20
_CODE_BITS = 53


class Groups:
    """They are numbered as the rows of the published effects, with the epochs after those.

    Each feature has two kinds, of which the second is for a number's knots.
    """

    def __init__(self, vocabulary: Vocabulary, values: Floats, arms: Ints, epochs: Ints, rate: float) -> None:
        """Each row's indexed features, its arm's key and its epoch's start. A share `rate` has a reward."""
        keys, own_rows, counts = np.unique(arms, return_inverse=True, return_counts=True)
        order = np.argsort(-counts, kind="stable")
        self.keys, self.own_rows = keys[order], order.argsort()[own_rows]
        self.epochs, self.epoch_of = np.unique(epochs, return_inverse=True)
        self.own_kind = 1 + 2 * len(vocabulary.features)
        self.epoch_kind = self.own_kind + 1
        self.tells_apart = ~np.isin(np.arange(self.epoch_kind + 1), (COMMON, self.epoch_kind))
        """[kind] Whether it can change the order of the arms."""

        kinds, codes = [np.zeros(1, np.int64)], [np.zeros(1, np.int64)]
        for column, feature in enumerate(vocabulary.features):
            codes.append(np.append(vocabulary.entry_codes(column), -1))
            is_knot = isinstance(feature, NumberFeature) & (codes[-1] > 0)
            kinds.append(1 + 2 * column + is_knot)
        codes += [np.append(self.keys, -1), self.epochs]
        kinds += [np.full(len(codes[-2]), self.own_kind), np.full(len(self.epochs), self.epoch_kind)]
        self.starts = np.cumsum([0, *map(len, kinds)])
        """Of each effect, and of the epochs."""
        self.kinds = np.concatenate(kinds)
        self.identities = np.concatenate(codes) + (self.kinds << _CODE_BITS + 1)

        rows, loadings = memberships(vocabulary.features, values, self.own_rows)
        loadings[np.concatenate(codes)[rows] < 0] = 0  # an unknown value has no effect to fit
        self._rows = np.vstack([rows, self.starts[-2] + self.epoch_of]).T.copy()
        self._loadings = np.vstack([loadings, np.ones(len(arms))]).T.copy()
        self._counts = np.bincount(self._rows.ravel(), self._loadings.ravel() != 0, len(self.kinds)) * 1.0
        # Slopes are published for the first rows of each effect.
        for column, start, end in zip(range(len(kinds)), self.starts, self.starts[1:], strict=False):
            own = self._counts[start:end]
            if 0 < column <= len(vocabulary.features) and vocabulary.features[column - 1].kind == "number":
                own[:-1] = np.inf
            own[:] = np.minimum.accumulate(own)
        # Among many, those with the most rows have been lucky, which slopes would mistake for an effect.
        own = self._counts[self.starts[-3] : self.starts[-2]]
        own *= (len(keys) <= _FEW_ARMS) | (own * rate >= _FEWEST_REWARDS)
        self._counts[0], self._counts[self.starts[-2] :] = np.inf, 0

    def design(self, vectors: Floats) -> tuple[Design, Ints]:
        """The groups with the most rows are wide. Also returns each of the design's groups' number here."""
        order = np.argsort(-self._counts, kind="stable")
        most = max(_MOST_WIDE_COEFFICIENTS // vectors.shape[1], 2 * _FEW_ARMS)
        wide = min(int(np.count_nonzero(self._counts)), most)
        if 0 < wide < len(order) and wide > 1:  # equal arms must get equal terms
            is_tied = self._counts[order[:wide]] == self._counts[order[wide]]
            wide -= int(np.count_nonzero(is_tied & np.isfinite(self._counts[order[:wide]])))
        return Design(vectors, order.argsort()[self._rows], self._loadings, self.kinds[order], wide), order
