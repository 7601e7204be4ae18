"""One self-contained HTML page."""

from collections.abc import Iterable
from html import escape

from bandit_worker.offline.evaluation import plot, summary
from bandit_worker.offline.evaluation.results import Evaluation

_LOAD_NOTHING = "default-src 'none'; style-src 'unsafe-inline'"
_STYLE = """
body{font:15px/1.5 system-ui,sans-serif;color:#1b1b1b;background:#fff;max-width:60rem;margin:2rem auto;
padding:0 1rem;overflow-wrap:anywhere}
h1{font-size:1.5rem}h2{font-size:1.15rem;margin:2rem 0 .3rem}h3{font-size:1rem;margin:1rem 0 .3rem}
.verdict{font-size:1.15rem;font-weight:600;background:#eef4f9;padding:.8rem 1rem;border-radius:6px}
.warning{border-left:3px solid #e69f00;padding-left:.7rem;margin:.4rem 0}
.note{color:#555;margin:.2rem 0 .6rem}.scroll{overflow-x:auto}
table{border-collapse:collapse;width:100%;font-variant-numeric:tabular-nums}
th,td{padding:.25rem .5rem;text-align:right;white-space:nowrap;border-bottom:1px solid #ddd}
th:first-child,td:first-child{text-align:left;padding-left:0}
svg{width:100%;height:auto;display:block}.scroll svg{min-width:40rem}
.grid{display:grid;grid-template-columns:repeat(auto-fill,minmax(min(24rem,100%),1fr));gap:.5rem 2rem}
.grid>*{min-width:0}
.legend{display:flex;flex-wrap:wrap;gap:0 1rem;list-style:none;padding:0;margin:.3rem 0;font-size:.85rem}
.legend i{display:inline-block;width:.75em;height:.75em;margin-right:.35em}
"""


def _paragraphs(texts: Iterable[str], kind: str = "note") -> str:
    return "".join(f'<p class="{kind}">{escape(text)}</p>' for text in texts)


def _scrolling(content: str) -> str:
    return f'<div class="scroll">{content}</div>'


def _table(rows: list[list[str]]) -> str:
    lines = (
        "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in row)
        for row, tag in zip(rows, ["th"] + ["td"] * len(rows), strict=False)
    )
    return _scrolling(f"<table><tr>{'</tr><tr>'.join(lines)}</tr></table>")


def _section(title: str, note: str, content: str) -> str:
    return f"<section><h2>{title}</h2>{_paragraphs([note])}{content}</section>"


def _grid(cells: Iterable[tuple[str, str]]) -> str:
    boxes = "".join(f"<div><h3>{escape(name)}</h3>{each}</div>" for name, each in cells)
    return f'<div class="grid">{boxes}</div>'


def render_report(result: Evaluation) -> str:
    title = escape(f"What other policies would have earned in {result.experiment}")
    series = [("logged", result.logged_course), *((each.name, each.course) for each in result.candidates)]
    details = (
        (each.name, _table(summary.estimates(each)) + _paragraphs(each.warnings, "warning"))
        for each in result.candidates
    )
    watched = summary.watched(result)
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width,initial-scale=1">',
        f'<meta http-equiv="Content-Security-Policy" content="{_LOAD_NOTHING}">',
        f"<title>{title}</title><style>{_STYLE}</style><h1>{title}</h1>",
        _paragraphs([result.verdict], "verdict"),
        _paragraphs(summary.opening(result)) + _paragraphs(result.warnings, "warning"),
        _section(
            f"Reward for each {result.attribution}",
            "Bars and grey bands are 95% intervals. A dot with no bar has no valid interval. The verdict "
            "follows from the interval of the difference, which is in the table.",
            _scrolling(plot.comparison(result)) + _table(summary.overview(result)),
        ),
        _section("Watched metrics", "By the same weights as the reward.", _table(watched)) if watched else "",
        _section(
            "Every estimate", "DM, Switch-DR and DR-os are only as right as the reward model.", _grid(details)
        ),
        _section(
            "Estimated regret",
            "Reward lost so far against the arms that the reward model thinks best. It is only as right as "
            "that model. A frozen candidate takes over from the logged policy after the rows that it "
            "learned from.",
            _scrolling(plot.regret(result)),
        ),
        _section(
            "Traffic share",
            "The most shown arms. Each step holds the same number of impressions, and times are UTC.",
            _grid((name, plot.traffic(each, result.times)) for name, each in series),
        ),
    ]
    return "\n".join(filter(None, parts)) + "\n</html>\n"
