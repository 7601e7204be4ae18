"""The three families of posterior, each holding many arms."""

from abc import ABC, abstractmethod
from typing import ClassVar, Self

import numpy as np
from scipy import special

from bandit_worker.columns.kernel import Floats, Ints


class Posterior(ABC):
    family: ClassVar[str]
    parameter_names: ClassVar[tuple[str, ...]]

    def __init__(self, *parameters: Floats) -> None:
        self.parameters = np.array(parameters, dtype=float)
        """[parameter, arm]"""

    def __len__(self) -> int:
        return int(self.parameters.shape[1])

    def take(self, arms: Ints) -> Self:
        return type(self)(*self.parameters[:, arms])

    def distinct(self) -> tuple[Self, Ints]:
        """The different posteriors, and which of them each arm has."""
        numbers: dict[tuple[float, ...], int] = {}
        which = [numbers.setdefault(arm, len(numbers)) for arm in zip(*self.parameters.tolist(), strict=True)]
        return type(self)(*np.array(list(numbers)).T), np.array(which)

    def describe(self) -> list[dict[str, object]]:
        """As in the policy message."""
        names = ("family", *self.parameter_names)
        return [dict(zip(names, (self.family, *arm), strict=True)) for arm in self.parameters.T.tolist()]

    @abstractmethod
    def mean(self) -> Floats: ...

    @abstractmethod
    def cdf(self, points: Floats) -> Floats:
        """[point, arm]"""

    @abstractmethod
    def quantile(self, level: float) -> Floats: ...


class Beta(Posterior):
    family, parameter_names = "beta", ("alpha", "beta")

    def mean(self) -> Floats:
        return np.asarray(self.parameters[0] / self.parameters.sum(axis=0))

    def cdf(self, points: Floats) -> Floats:
        return np.asarray(special.betainc(*self.parameters, points[:, None]))

    def quantile(self, level: float) -> Floats:
        return np.asarray(special.betaincinv(*self.parameters, level))


class Gamma(Posterior):
    family, parameter_names = "gamma", ("shape", "rate")

    def mean(self) -> Floats:
        return np.asarray(self.parameters[0] / self.parameters[1])

    def cdf(self, points: Floats) -> Floats:
        shape, rate = self.parameters
        return np.asarray(special.gammainc(shape, rate * points[:, None]))

    def quantile(self, level: float) -> Floats:
        shape, rate = self.parameters
        return np.asarray(special.gammaincinv(shape, level) / rate)


class Student(Posterior):
    family, parameter_names = "student-t", ("location", "scale", "degrees_of_freedom")

    def mean(self) -> Floats:
        return np.asarray(self.parameters[0])

    def cdf(self, points: Floats) -> Floats:
        location, scale, freedom = self.parameters
        return np.asarray(special.stdtr(freedom, (points[:, None] - location) / scale))

    def quantile(self, level: float) -> Floats:
        location, scale, freedom = self.parameters
        return np.asarray(location + scale * special.stdtrit(freedom, level))
