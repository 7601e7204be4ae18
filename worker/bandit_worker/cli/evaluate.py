"""The `evaluate` command."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from bandit_worker.cli.outputs import check_writable
from bandit_worker.cli.progress import ProgressDisplay
from bandit_worker.cli.text import print_table, say
from bandit_worker.config import Config
from bandit_worker.core.errors import BanditError
from bandit_worker.offline.evaluation import summary
from bandit_worker.offline.evaluation.api import evaluate
from bandit_worker.offline.evaluation.results import Evaluation


def run_evaluate(
    *,
    config: Path,
    recording: Path,
    policies: list[str],
    json: bool,
    report: Path | None,
    truth: list[str],
    on_policy: list[str],
    **options: Any,
) -> None:
    check_writable(report)
    truths = _by_candidate("--truth", truth, policies, float)
    truths |= _by_candidate("--on-policy", on_policy, policies, Path)
    with ProgressDisplay() as display:
        result = evaluate(
            recording,
            policies,
            config=Config.load(config),
            truth=truths,
            on_invalid=display.rejections.add,
            on_progress=display.progress,
            **{name: value for name, value in options.items() if value is not None},
        )
    if report:
        from bandit_worker.offline.evaluation.report import render_report  # matplotlib is slow to load

        report.write_text(render_report(result), "utf-8", errors="replace")
    if json:
        print(result.model_dump_json(ensure_ascii=True))
    else:
        _print(result)


def _by_candidate(
    flag: str, texts: list[str], policies: list[str], parse: Callable[[str], Any]
) -> dict[str, Any]:
    values = {}
    for text in texts:
        name, _, value = text.rpartition("=")
        if not name and len(policies) != 1:
            raise BanditError(f"Say which candidate {flag} is for, as in {flag} NAME={value}.")
        try:
            values[name or policies[0]] = parse(value)
        except ValueError:
            raise BanditError(f"{flag} {text} needs a number.") from None
    return values


def _print(result: Evaluation) -> None:
    say(*summary.opening(result))
    for candidate in result.candidates:
        say("", candidate.name, style="bold")
        print_table(*summary.estimates(candidate))
        for warning in candidate.warnings:
            say(f"warning: {warning}", style="yellow")
    print()
    print_table(*summary.overview(result))
    print()
    if watched := summary.watched(result):
        print_table(*watched)
        print()
    for warning in result.warnings:
        say(f"warning: {warning}", style="yellow")
    say(result.verdict, style="bold")
