"""An evaluation as rows of text, for the terminal and the page."""

from bandit_worker.offline.evaluation.results import CandidateResult, Evaluation, ValueEstimate

ESTIMATOR_NAMES = {
    "replay": "Replay",
    "ipw": "IPW",
    "snipw": "SNIPW",
    "dm": "DM",
    "dr": "DR",
    "sndr": "SNDR",
    "switch_dr": "Switch-DR",
    "dr_os": "DR-os",
    "ipw_clipped": "clipped IPW",
    "dr_clipped": "clipped DR",
}


def number(value: float | None, sign: str = "") -> str:
    if value is None:
        return "none"
    return f"{value:{sign},.0f}" if 100 <= abs(value) < 1e12 else f"{value:{sign}.3g}"


def span(estimate: ValueEstimate, sign: str = "") -> str:
    return " to ".join(number(end, sign) for end in estimate.interval) if estimate.interval else "none"


def opening(result: Evaluation) -> list[str]:
    fit = result.reward_model
    later = {each.rows: each.logged for each in result.candidates if each.rows < result.rows}
    return [
        f"{result.rows:,} {result.attribution}s, {result.clicks:,} with a reward. The logged policy earned "
        f"{number(result.logged.value)} for each (95% interval: {span(result.logged)}).",
        *(
            f"A frozen candidate is evaluated on the last {rows:,}, where the logged policy earned "
            f"{number(logged.value)} (95% interval: {span(logged)})."
            for rows, logged in later.items()
        ),
        f"The reward model's {fit.metric} is {fit.loss:.4g}; a constant's is {fit.constant_loss:.4g}.",
    ]


def overview(result: Evaluation) -> list[list[str]]:
    rows = [
        {
            "candidate": each.name,
            "SNIPW": number(each.estimates["snipw"].value),
            "logged": number(each.logged.value),
            "difference": number(each.difference.value, "+"),
            "95% interval": span(each.difference, "+"),
            "effective rows": f"{each.effective_sample_size:,.0f} of {each.rows:,}",
            "largest weight": number(each.largest_weight),
            "verdict": each.verdict,
        }
        for each in result.candidates
    ]
    return [list(rows[0]), *(list(row.values()) for row in rows)]


def watched(result: Evaluation) -> list[list[str]]:
    """Empty if no metric is watched."""
    rows = [
        [
            *(each.name, metric, number(effect.snipw.value), number(effect.logged.value)),
            *(number(effect.difference.value, "+"), span(effect.difference, "+"), effect.verdict),
        ]
        for each in result.candidates
        for metric, effect in each.watched.items()
    ]
    header = ["candidate", "watched", "SNIPW", "logged", "difference", "95% interval", "verdict"]
    return rows and [header, *rows]


def estimates(candidate: CandidateResult) -> list[list[str]]:
    rows = [["estimator", "value", "95% interval", "method", f"error against {number(candidate.truth)}"]]
    for key, each in candidate.estimates.items():
        error = "" if each.relative_error is None else f"{each.relative_error:.1%}"
        rows.append([ESTIMATOR_NAMES[key], number(each.value), span(each), each.method or "", error])
    return [row[: -1 if candidate.truth is None else None] for row in rows]
