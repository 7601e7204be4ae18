"""The part of a policy that depends on context. docs/contextual.md says how to score it."""

from typing import Annotated, Literal

from pydantic import Field

from bandit_worker.messages.versioned import Model


class NumberFeature(Model):
    """One entry: (value - center) / scale, held within ±limit. 0 if the value is missing."""

    kind: Literal["number"] = "number"
    name: str
    center: float
    scale: float
    limit: float | None


class CategoryFeature(Model):
    """One entry for each category: 1 for the value's, and 0 for the others."""

    kind: Literal["category"] = "category"
    name: str
    categories: list[str]


Feature = Annotated[NumberFeature | CategoryFeature, Field(discriminator="kind")]


class ArmModel(Model):
    arm: str
    coefficients: list[float]
    factor: list[float]
    """The lower triangle, row by row, of L, where L Lᵀ is the covariance of the coefficients."""


class ContextModel(Model):
    link: Literal["identity", "logit"]
    rule: Literal["ucb", "thompson"]
    exploration: float
    """Multiplies each score's standard deviation."""
    intercept: bool
    features: list[Feature]
    arms: list[ArmModel]
    """The served arms that are not pinned."""
