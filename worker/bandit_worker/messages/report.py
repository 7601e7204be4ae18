"""What the learner stores beside each policy, for the metrics and the status page."""

from bandit_worker.messages.versioned import Model, Versioned


class Timeline(Model):
    """An experiment's past, in steps that widen with age."""

    times_s: list[float]
    """[step + 1] Where the steps begin and end, as Unix event time."""
    shares: dict[str, list[float]]
    """[step] The leading arms' shares of the impressions."""
    regret: list[float]
    """[step] Estimated regret up to the end of the step."""
    even_split_regret: list[float]


class DelayHistogram(Model):
    """Accepted clicks, by how long after their impression they came."""

    edges_s: list[float]
    clicks_up_to: list[int]
    """[edge]"""
    clicks: int
    sum_s: float
    """Estimated from bins half an octave wide."""


class Mismatch(Model):
    """The arm whose recent traffic is furthest from what the served policies asked for."""

    arm: str
    observed_share: float
    expected_share: float
    excess: float
    """The part of the difference that chance does not explain, over the larger share: 0 to 1."""

    @property
    def is_alarming(self) -> bool:
        """As the alert BanditTrafficMismatch has it."""
        return self.excess > 0.1


class Report(Versioned):
    version: int
    """Of the policy that it goes with."""
    even_split_regret: float
    regret_per_impression: float
    """Of recent impressions."""
    even_split_regret_per_impression: float
    pending_impressions: int
    timeline: Timeline
    delays: DelayHistogram
    mismatch: Mismatch | None = None
    """None until an impression could be checked."""
