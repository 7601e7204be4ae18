"""The `status` command, whose report `replay` prints too."""

import math
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from bandit_worker.cli.summaries import print_archived, print_template, what_is_usual
from bandit_worker.cli.text import print_table, reward_words, say
from bandit_worker.config import Config
from bandit_worker.config.section import suggestion
from bandit_worker.config.templates import table_of
from bandit_worker.core.errors import NoPolicyError
from bandit_worker.core.outcomes import OUTCOMES
from bandit_worker.log.kafka.store import KafkaStore
from bandit_worker.messages.events import CLICK_METRIC
from bandit_worker.messages.policy import ArmPolicy, Guardrail, Policy, SegmentRate
from bandit_worker.messages.status import Status
from bandit_worker.worker.monitoring.readings import (
    UNKNOWN,
    Reading,
    caveats,
    has_context,
    leading_arms,
    readings,
    share_of,
)
from bandit_worker.worker.status import read_status

_MOST_ARMS, _MOST_WATCHED_ARMS, _MOST_STOPS = 20, 5, 5
_MOST_COMPARISONS, _MOST_PLAIN_COMPARISONS = 15, 3
_MOST_DECIMALS, _MOST_ACTIONS = 9, 10
_MOST_SEGMENTS, _MOST_SEGMENT_RATES, _MOST_EFFECTS = 12, 3, 10
_MOST_UNASKED, _MOST_ASKED_FOR, _MOST_IN_FULL, _MOST_WARNINGS = 10, 1000, 5, 20


def run_status(config: Path, experiment: str | None, all: bool, json: bool) -> None:
    settings = Config.load(config)
    with KafkaStore(settings.kafka) as store:
        print_status(read_status(settings, store, archived=all), json, experiment, is_asked=all)


def print_status(status: Status, as_json: bool, wanted: str | None = None, is_asked: bool = False) -> None:
    """Only the experiment that is `wanted`, or those that match it as a template would.

    The list of archived ones is short unless it `is_asked` for.
    """
    if wanted is not None:
        status = _narrowed(status, wanted)
    if as_json:
        print(status.model_dump_json(ensure_ascii=True))
    else:
        _print_policies(status.policies, wanted, is_asked)
        names = ("read", *OUTCOMES)
        totals = {stream: {name: f"{count:,}" for name, count in counts} for stream, counts in status.events}
        rows = [[stream, *(each.get(name, "") for name in names)] for stream, each in totals.items()]
        print_table(["", *names], *rows)
        if any(policy.attribution == "unit" for policy in status.policies):
            say("By unit, a later exposure is a duplicate, and a click outside every test ends as an orphan.")
    shown = status.warnings if as_json else status.warnings[:_MOST_WARNINGS]
    for warning in shown:
        print(f"warning: {warning}", file=sys.stderr)
    if more := len(status.warnings) - len(shown):
        print(f"warning: and {more:,} more, which --json lists", file=sys.stderr)


def _narrowed(status: Status, wanted: str) -> Status:
    chosen = [each for each in status.policies if table_of(each.experiment, [wanted])]
    if not chosen:
        names = [each.experiment for each in status.policies]
        hint = f"; {suggestion(wanted, names)}" if names else "."
        raise NoPolicyError(f"No experiment is named {wanted!r} (--all has the archived ones){hint}")
    others = {text for each in status.policies for text in each.warnings()}
    others -= {text for each in chosen for text in each.warnings()}
    warnings = [text for text in status.warnings if text not in others]
    return status.model_copy(update={"policies": chosen, "warnings": warnings})


def _print_policies(policies: list[Policy], wanted: str | None, is_asked: bool) -> None:
    by_template, archived = defaultdict[str, list[Policy]](list), []
    for policy in policies:
        if wanted and len(policies) <= _MOST_IN_FULL:
            _print_policy(policy)
        elif policy.state == "archived":
            archived.append(policy)
        elif policy.template_name:
            by_template[policy.template_name].append(policy)
        else:
            _print_policy(policy)
    for template, own in by_template.items():
        print_template(template, own, _MOST_ASKED_FOR if wanted else _MOST_UNASKED)
    if archived:
        print_archived(archived, _MOST_ASKED_FOR if is_asked else _MOST_UNASKED)
    if not policies:
        say("No experiment has a policy yet.", "")


def _print_policy(policy: Policy) -> None:
    say(_heading(policy), style="bold")
    _print_arms(policy)
    if policy.has_data and has_context(policy):
        _print_segments(policy)
    read = readings(policy)
    is_plain = policy.attribution != "unit" and not policy.watched
    if policy.watched:
        _print_watched(policy)
    if read and not is_plain:
        say("")
    _print_comparisons(policy, read, is_plain)
    if not is_plain:
        say("")
    conclusions = ["No data yet: no reward has been learned from."]
    if policy.has_data:
        conclusions = [*_verdict(policy, read), *_earnings(policy)]
    say(*_stops(policy), *conclusions, *what_is_usual(policy), *_omissions(policy), *_actions(policy), "")


def _heading(policy: Policy) -> str:
    parts = [policy.policy, f"version {policy.version}"]
    if policy.state != "learning":
        parts.append(policy.state)
    if policy.attribution == "unit":
        parts.append("by unit")
    if policy.goal != CLICK_METRIC:
        parts.append(f"goal {policy.goal}")
    if policy.has_data:
        interval = policy.regret_interval and " (90% interval {:,.1f} to {:,.1f})".format(
            *policy.regret_interval
        )
        parts.append(f"estimated regret {policy.estimated_regret:,.1f}{interval or ''}")
    return f"{policy.experiment}: {', '.join(parts)}"


def _print_arms(policy: Policy) -> None:
    arms, is_by_unit = leading_arms(policy, _MOST_ARMS), policy.attribution == "unit"
    columns = {
        "arm": [arm.arm for arm in arms],
        "traffic" if has_context(policy) else "weight": [f"{share_of(policy)(arm):.1%}" for arm in arms],
        "units" if is_by_unit else "impressions": [f"{arm.impressions:,}" for arm in arms],
        "clicks" if policy.goal == CLICK_METRIC else "events": [f"{arm.clicks:,}" for arm in arms],
    }
    if any(arm.posterior.family != "beta" or arm.reward != arm.clicks for arm in arms):
        columns["reward"] = _totals([arm.reward for arm in arms])
    estimates = _estimates(arms)
    if has_context(policy):  # as observed, since a prior would outweigh the few impressions of a product
        earned = [arm.reward / max(arm.impressions, 1) for arm in arms]
        estimates = {
            "mean where shown": [f"{each:,.2f}" if abs(each) >= 1 else f"{each:.4f}" for each in earned]
        }
    columns |= estimates if policy.has_data else {name: ["-"] * len(arms) for name in estimates}
    columns["status"] = [arm.status for arm in arms]
    print_table(list(columns), *zip(*columns.values(), strict=True))
    if len(policy.arms) > len(arms):
        say(f"and {len(policy.arms) - len(arms):,} more arms, which --json lists")
    if (others := policy.other_arms) and others.arms:
        reward = "" if others.reward == others.clicks else f", and a reward of {_totals([others.reward])[0]}"
        say(
            f"and {others.arms:,} arms that were shown less, with {others.impressions:,} impressions and "
            f"{others.clicks:,} {'clicks' if policy.goal == CLICK_METRIC else 'events'} in all{reward}"
        )


def _print_segments(policy: Policy) -> None:
    say("Each arm is shown to different visitors, so these means do not rank the arms.")
    segments, labels, rates = policy.segments[:_MOST_SEGMENTS], list[list[str]](), list[SegmentRate]()
    for segment in segments:
        for place, rate in enumerate(segment.rates[:_MOST_SEGMENT_RATES]):
            heading = ["", ""] if place else [", ".join(segment.when) or "everyone", f"{segment.share:.0%}"]
            labels.append([*heading, rate.arm])
            rates.append(rate)
    if rates:
        estimates = _estimates(rates)
        rows = ([*label, *figures] for label, *figures in zip(labels, *estimates.values(), strict=True))
        say("")
        print_table(["segment", "share", "best arms", *estimates], *rows)
    if more := len(policy.segments) - len(segments):
        say(f"and {more:,} smaller segments, which --json lists")
    if effects := [" with ".join(each) for each in policy.effects]:
        rest = f"; and {more:,} more" if (more := len(effects) - _MOST_EFFECTS) > 0 else ""
        say(f"What changes the best arm: {'; '.join(effects[:_MOST_EFFECTS])}{rest}.")
    elif policy.policy == "contextual" and policy.features and len(segments) < 2:
        say("No feature has been found to change the best arm so far.")
    say("")


def _estimates(arms: Sequence[ArmPolicy | SegmentRate]) -> dict[str, list[str]]:
    mean = _format_of_means(arms) if arms else str
    return {
        "mean": [mean(arm.mean) for arm in arms],
        "95% interval": [" to ".join(map(mean, arm.interval)) for arm in arms],
        "P(best)": [f"{arm.p_best:.1%}" for arm in arms],
    }


def _format_of_means(arms: Sequence[ArmPolicy | SegmentRate]) -> Callable[[float], str]:
    """Three digits of the largest mean, or as many as give two of the narrowest interval's width."""
    largest = max(abs(arm.mean) for arm in arms) or 1
    narrowest = min(max(arm.interval[1] - arm.interval[0], largest / 1e6) for arm in arms)
    decimals = max(2 - math.floor(math.log10(largest)), 1 - math.floor(math.log10(narrowest)), 0)
    return lambda value: f"{value:,.{decimals}f}" if decimals <= _MOST_DECIMALS else f"{value:.4g}"


def _totals(values: list[float]) -> list[str]:
    if all(value == round(value) for value in values):
        return [f"{value:,.0f}" for value in values]
    return [f"{value:,.2f}" if max(map(abs, values)) >= 10 else f"{value:.4g}" for value in values]


def _print_watched(policy: Policy) -> None:
    arms = leading_arms(policy, _MOST_WATCHED_ARMS)
    rows = ([name, *_totals([arm.metrics[name].reward for arm in arms])] for name in policy.watched)
    say("")
    print_table(["watched totals", *(arm.arm for arm in arms)], *rows)


def _print_comparisons(policy: Policy, read: list[Reading], is_plain: bool) -> None:
    if is_plain:
        shown = [each for each in read if each.result != UNKNOWN][:_MOST_PLAIN_COMPARISONS]
    else:
        shown = read[:_MOST_COMPARISONS]
    if shown:
        columns = {f"against {policy.control}": [each.arm for each in shown]}
        if not is_plain:
            columns["metric"] = [each.metric for each in shown]
        columns["lift"] = ["-" if each.lift is None else f"{each.lift:+,.1%}" for each in shown]
        columns["95% interval"] = [
            "{:+,.1%} to {:+,.1%}".format(*each.interval) if each.interval else "-" for each in shown
        ]
        columns["result"] = [each.result for each in shown]
        if policy.guardrails:
            columns["guardrail"] = [
                f"{_bounds(policy.guardrails[each.metric])}: {each.guardrail}" if each.guardrail else ""
                for each in shown
            ]
        print_table(list(columns), *zip(*columns.values(), strict=True))
    rest = read[len(shown) :]
    if rest and is_plain and rest[0].result == UNKNOWN:
        subject = rest[0].arm if len(rest) == 1 else f"any {'other ' if shown else ''}arm"
        say(f"Cannot tell yet whether {subject} is better or worse than {policy.control}, the control.")
    elif rest:
        counts = ", ".join(f"{count:,} {result}" for result, count in Counter(r.result for r in rest).items())
        say(f"and {len(rest):,} more comparisons ({counts}); --json has the figures")


def _bounds(guardrail: Guardrail) -> str:
    least, most = (
        None if each is None else f"{100 * each:+g}%" for each in (guardrail.min_lift, guardrail.max_lift)
    )
    return f"{least} to {most}" if least and most else f"min {least}" if least else f"max {most}"


def _stops(policy: Policy) -> Iterator[str]:
    stopped = policy.stopped_arms
    for arm in stopped[:_MOST_STOPS]:
        yield f"Stopped: {arm.arm}. {arm.reason}"
    if len(stopped) > _MOST_STOPS:
        yield f"and {len(stopped) - _MOST_STOPS:,} more stopped arms, which --json lists"


def _verdict(policy: Policy, read: list[Reading]) -> Iterator[str]:
    if (verdict := policy.verdict) and sum(arm.weight > 0 for arm in policy.arms) > 1:
        leader = next(arm for arm in policy.arms if arm.arm == verdict.leader)
        if verdict.expected_loss < abs(leader.mean):
            loss = f"{verdict.expected_loss / abs(leader.mean):.2%}"
        else:
            loss = f"{verdict.expected_loss:.3g} for each {policy.attribution}"
        opening = (
            f"Decided: choosing {leader.arm}" if verdict.decided else f"Undecided: choosing {leader.arm} now"
        )
        best = "the best arm that is served" if any(not arm.weight for arm in policy.arms) else "the best arm"
        yield " ".join([f"{opening} is expected to lose {loss} against {best}.", *caveats(policy, read)])


def _earnings(policy: Policy) -> Iterator[str]:
    if (gain := policy.gain) and len(policy.arms) > 1:
        low, high = gain.interval
        size = max(abs(low), abs(high))
        amount = "{:+,.0f}".format if size >= 20 else "{:+.2g}".format
        share = "" if gain.relative is None else f" ({gain.relative:+.1%})"
        is_counted = all(arm.posterior.family != "student-t" for arm in policy.arms)
        what = reward_words(policy.goal, is_counted)
        how = "earned more" if low > 0 else "earned less" if high < 0 else "not clearly earned more or less"
        yield (
            f"The bandit has {how} than an even split: about {amount(gain.reward)} {what}{share}, "
            f"95% interval {amount(low)} to {amount(high)}."
        )
    if lift := policy.lift:
        share = f" ({lift.difference / lift.holdout_mean:+.1%})" if lift.holdout_mean > 0 else ""
        low, high = lift.interval
        yield (
            f"Lift over an even split, as the holdout measures it: {lift.difference:+.3g} for each "
            f"{policy.attribution}{share}, 95% interval {low:+.3g} to {high:+.3g}."
        )


def _actions(policy: Policy) -> Iterator[str]:
    if (earlier := len(policy.actions) - _MOST_ACTIONS) > 0:
        yield f"{earlier} earlier actions are in --json."
    for each in policy.actions[-_MOST_ACTIONS:]:
        refusal = ", refused" if each.refused else ""
        yield f"{each.time:%Y-%m-%dT%H:%M:%SZ} {each.action} by {each.author}{refusal}. {each.outcome}"


def _omissions(policy: Policy) -> Iterator[str]:
    """What the model does not see."""
    if policy.attribution == "unit":
        yield f"Crossovers, in which a unit was shown another arm than its first: {policy.crossovers:,}."
    if capped := [arm for arm in policy.arms if arm.discounted_reward]:
        most = max(capped, key=lambda arm: abs(arm.discounted_reward))
        others = f", and some of {len(capped) - 1:,} more arms'" if len(capped) > 1 else ""
        amount = f"{most.discounted_reward:,.6g} of {most.arm}'s reward"
        is_all_capped = not any(arm.discounted_impressions for arm in policy.arms)
        yield f"{'Over the cap' if is_all_capped else 'Discounted'}, and not learned from: {amount}{others}."
    if left_out := [arm for arm in policy.arms if arm.discounted_impressions]:
        most = max(left_out, key=lambda arm: arm.discounted_impressions)
        total = sum(arm.discounted_impressions for arm in left_out)
        whose = (
            "units came back to a kept arm"
            if policy.attribution == "unit"
            else "impressions were of outlying units, such as bots"
        )
        largest = f"{most.arm} had {most.discounted_impressions:,} of them"
        yield f"{total:,} {whose}, and were not learned from. {largest}."
    for each in policy.features:
        if each.absent or each.unknown:
            unlisted = f", and had a category that is not listed in {each.unknown:,}" if each.unknown else ""
            yield f"The feature {each.name} was absent from {each.absent:,} impressions{unlisted}."
    if policy.discarded_events:
        yield f"{policy.discarded_events:,} events were read under earlier settings, and not learned from."
