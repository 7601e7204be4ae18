"""Many experiments, with a line for each."""

from collections import Counter
from collections.abc import Iterator

from bandit_worker.cli.text import print_table, say
from bandit_worker.messages.policy import Policy
from bandit_worker.worker.monitoring.readings import has_context

_LONGEST_ARM = 40


def print_template(template: str, policies: list[Policy], most: int) -> None:
    """Those that an operator holds come first, and then the busiest."""
    states = Counter(each.state for each in policies if each.state != "learning")
    held = "".join(f", {count:,} {state}" for state, count in sorted(states.items()))
    total = sum(each.impressions for each in policies)
    say(f"{template}: {_counted(policies, 'live ')}{held}, {total:,} impressions", style="bold")
    if taught := [each for each in policies if each.template]:
        say(*what_is_usual(max(taught, key=lambda each: each.version)))
    ranked = sorted(policies, key=lambda each: (each.state == "learning", -each.impressions))
    _print_lines(ranked[:most], len(policies), "more")


def what_is_usual(policy: Policy) -> Iterator[str]:
    if usual := policy.template:
        life = usual.lifetime_impressions
        yield (
            f"Usual in {usual.experiments} experiments of {usual.name}: a mean of {usual.mean:.3g}, and arms "
            f"{usual.arm_deviation:.2g} from it{f', over {life:,} {policy.attribution}s' if life else ''}."
        )


def print_archived(policies: list[Policy], most: int) -> None:
    """Those that ended last."""
    say(f"Archived: {_counted(policies, '')}", style="bold")
    _print_lines(policies[-most:], len(policies), "earlier ones")


def _counted(policies: list[Policy], kind: str) -> str:
    return f"{len(policies):,} {kind}experiment{'s' * (len(policies) != 1)}"


def _print_lines(shown: list[Policy], total: int, others: str) -> None:
    heading = ["experiment", "started (UTC)", "impressions", "leader", "mean", "P(best)", "state"]
    print_table(heading, *map(_line, shown))
    if total > len(shown):
        say(f"and {total - len(shown):,} {others}, which --json lists")
    say("")


def _line(policy: Policy) -> list[str]:
    start = f"{policy.started_at:%Y-%m-%d %H:%M}" if policy.started_at else "-"
    leader = max(policy.arms, key=lambda arm: arm.p_best)
    name = leader.arm if len(leader.arm) <= _LONGEST_ARM else f"{leader.arm[: _LONGEST_ARM - 3]}..."
    result = [name, f"{leader.mean:.3g}", f"{leader.p_best:.1%}"] if policy.has_data else ["-"] * 3
    if policy.has_data and has_context(policy):
        result = ["by segment", "-", "-"]
    return [policy.experiment, start, f"{policy.impressions:,}", *result, policy.state]
