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
    knots: list[float] = Field(default_factory=list)
    """One more entry for each: 1 where the first entry is at that knot, falling evenly to 0 at the next."""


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


class Effect(Model):
    """What one feature of an arm, or its name, adds to the score. Arrays are little-endian, in base64.

    It has a row for each entry of the feature, or for each key, and a last one for any other value.
    """

    intercepts: str
    """[row, mean or variance] in float32."""
    slopes: str
    """[row, mean or variance, term after the first] in float32. The last one serves all further rows."""
    keys: str = ""
    """Each arm's CRC-32, in uint32."""


class ContextModel(Model):
    link: Literal["identity", "logit"]
    rule: Literal["ucb", "thompson"]
    exploration: float
    """Multiplies each score's standard deviation."""
    intercept: bool
    features: list[Feature]
    arms: list[ArmModel]
    """Under a named regression, the served arms that are not pinned. The rest is for `contextual`."""
    terms: list[list[int]] = Field(default_factory=list)
    """Each is the product of these entries of the context's vector."""
    arm_features: list[Feature] = Field(default_factory=list)
    effects: list[Effect] = Field(default_factory=list)
    """One that all arms share, one for each of `arm_features`, and a last one for the arms themselves."""
    optimism: float = 0.0
    """How many standard deviations are added to each score."""
    pinned: list[str] = Field(default_factory=list)
