"""The Grafana dashboard. `make deploy-files` writes it to dashboard.json."""

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, timeseries
from grafana_foundation_sdk.models import common as options
from grafana_foundation_sdk.models import dashboard as model

_SOURCE = options.DataSourceRef(type_val="prometheus", uid="${datasource}")
_JOB = "job=${job:doublequote}"
_EXPERIMENT = _JOB + ", experiment=${experiment:doublequote}"
_MOST_ARMS = 12


def _of_experiment(name: str, by: str = "experiment") -> str:
    """One series, whichever worker has the learner."""
    return f"max by ({by}) (bandit_{name}{{{_EXPERIMENT}}})"


def _of_job(name: str, by: str = "job", combine: str = "max") -> str:
    return f"{combine} by ({by}) (bandit_{name}{{{_JOB}}})"


def _rate(counter: str, labels: str, by: str) -> str:
    """Of a counter that moves with the learner.

    A sum of the workers' own rates would count twice when it moves and comes back. A subquery's points are at
    round times in UTC and Grafana's in the viewer's zone, so a window may hold too few of them for `rate`.
    """
    now, before = (
        f"max by ({by}) (last_over_time(bandit_{counter}{{{labels}}}[$__rate_interval]{offset}))"
        for offset in ("", " offset $__rate_interval")
    )
    return f"({now} - {before} >= 0) * 1000 / $__rate_interval_ms"


def _of_leading_arms(name: str, by: str = "arm") -> str:
    """The same arms over the whole range, which a plain topk would not give."""
    shares = f"avg_over_time(bandit_traffic_share{{{_EXPERIMENT}}}[$__range] @ end())"
    return f"{_of_experiment(name, by)} and on (arm) topk({_MOST_ARMS}, max by (arm) ({shares}))"


def _quantiles(buckets: str) -> dict[str, str]:
    levels = {"median": 0.5, "95th percentile": 0.95}
    return {name: f"histogram_quantile({level}, {buckets})" for name, level in levels.items()}


def _fill(panel, title: str, meaning: str, unit: str, queries: dict[str, str]):
    """`queries` are keyed by their legends."""
    for letter, (legend, query) in zip("ABCD", queries.items(), strict=False):
        panel.with_target(prometheus.Dataquery().ref_id(letter).expr(query).legend_format(legend))
    return panel.title(title).description(meaning).unit(unit).datasource(_SOURCE)


def _graph(title: str, meaning: str, unit: str, queries: dict[str, str]) -> timeseries.Panel:
    legend = common.VizLegendOptions().show_legend(True).display_mode(options.LegendDisplayMode.LIST)
    tooltip = (
        common.VizTooltipOptions().mode(options.TooltipDisplayMode.MULTI).sort(options.SortOrder.DESCENDING)
    )
    panel = timeseries.Panel().span(8).height(8).line_width(2).show_points(options.VisibilityMode.NEVER)
    panel.legend(legend.placement(options.LegendPlacement.BOTTOM)).tooltip(tooltip)
    return _fill(panel, title, meaning, unit, queries)


def _number(title: str, meaning: str, unit: str, query: str) -> stat.Panel:
    panel = stat.Panel().span(4).height(4).color_mode(options.BigValueColorMode.NONE)
    panel.reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
    # An instant query, so that a series that has gone shows no old value.
    panel.with_target(prometheus.Dataquery().ref_id("A").expr(query).instant())
    return _fill(panel, title, meaning, unit, {})


def _learning() -> list[timeseries.Panel]:
    return [
        _graph(
            "Regret",
            "Reward lost so far against the best arm, or each visitor's under a contextual policy, by the "
            "posterior. It flattens as the policy learns.",
            "short",
            {
                "policy": _of_experiment("estimated_regret"),
                "90% interval, lower end": _of_experiment("estimated_regret_lower"),
                "90% interval, upper end": _of_experiment("estimated_regret_upper"),
                "even split": _of_experiment("even_split_regret"),
            },
        ).min(0),
        _graph(
            "Traffic share",
            f"Each arm's share of recent impressions, as observed. The {_MOST_ARMS} largest are shown.",
            "percentunit",
            {"{{arm}}": _of_leading_arms("traffic_share")},
        )
        .stacking(common.StackingConfig().mode(options.StackingMode.NORMAL))
        .fill_opacity(70)
        .min(0)
        .max(1),
        _graph(
            "Regret for each impression",
            "The rate at which reward is being lost now.",
            "short",
            {
                "policy": _of_experiment("regret_per_impression"),
                "even split": _of_experiment("even_split_regret_per_impression"),
            },
        ).min(0),
    ]


def _with_faint_ends(panel: timeseries.Panel) -> timeseries.Panel:
    """Its second and third queries are the ends of the first's interval."""
    faint = [
        model.DynamicConfigValue("custom.lineWidth", 1),
        model.DynamicConfigValue("custom.lineStyle", {"fill": "dash", "dash": [4, 4]}),
        model.DynamicConfigValue("custom.hideFrom", {"legend": True, "tooltip": False, "viz": False}),
        model.DynamicConfigValue("color", {"mode": "fixed", "fixedColor": "gray"}),
    ]
    return panel.override_by_query("B", faint).override_by_query("C", faint)


def _posteriors() -> list[timeseries.Panel]:
    means = {
        "{{arm}}": "posterior_mean",
        "{{arm}}, lower": "posterior_lower",
        "{{arm}}, upper": "posterior_upper",
    }
    return [
        _with_faint_ends(
            _graph(
                "Mean reward where shown",
                "The posterior mean for one impression or unit, between the ends of its 95% interval. Under "
                "a contextual policy each arm has its own visitors, so this does not rank the arms.",
                "short",
                {legend: _of_leading_arms(name) for legend, name in means.items()},
            )
        ),
        *(
            _graph(title, meaning, "percentunit", {"{{arm}}": _of_leading_arms(name)}).min(0).max(1)
            for title, meaning, name in (
                (
                    "P(best)",
                    "Of being the best arm. Under a contextual policy, `status` has it for each segment.",
                    "p_best",
                ),
                ("Policy weight", "The share that the published policy asks for.", "policy_weight"),
            )
        ),
    ]


def _results() -> list[timeseries.Panel]:
    ends, pair = {"": "", ", lower": "_lower", ", upper": "_upper"}, "{{arm}}: {{metric}}"
    lift = _graph(
        "Lift over the control",
        "On the goal and each watched metric. It is significant once both dashed ends are on one side of 0.",
        "percentunit",
        {pair + legend: _of_leading_arms(f"lift{end}", "arm, metric") for legend, end in ends.items()},
    )
    gain = _graph(
        "Gain over an even split",
        "The reward that the bandit has earned so far, between the ends of its 95% interval.",
        "short",
        {f"gain{legend}": _of_experiment(f"gain{end}") for legend, end in ends.items()},
    )
    graphs = [
        (
            "Stopped arms",
            "Those that have broken a guardrail. `status` gives the reason.",
            "none",
            {"{{arm}}": _of_experiment("arm_stopped", "arm")},
        ),
        (
            "Reward",
            "The goal's total. An arm with more traffic has more.",
            "short",
            {"{{arm}}": _of_leading_arms("reward")},
        ),
        (
            "Watched totals",
            "Of the further metrics. Compare arms by their lifts, and not by these.",
            "short",
            {pair: _of_leading_arms("watched_reward", "arm, metric")},
        ),
        (
            "Crossovers for each unit",
            "Exposures to another arm than the unit's first, if that is served. The alert fires above 5%.",
            "percentunit",
            {"crossovers": _of_experiment("crossover_ratio")},
        ),
    ]
    return [_with_faint_ends(lift), _with_faint_ends(gain), *(_graph(*graph) for graph in graphs)]


def _health_now() -> list[stat.Panel]:
    return [
        _number("Ready workers", "Those whose /readyz answers 200.", "none", _of_job("ready", combine="sum")),
        _number("Policy version", "As last published.", "none", _of_experiment("policy_version")),
        _number("Policy age", "It grows while nothing changes.", "s", _of_experiment("policy_age_seconds")),
        _number(
            "Clicks that join",
            "Since the beginning. The orders of users in no test do not.",
            "percentunit",
            _of_job("click_join_ratio"),
        ),
        _number(
            "Pending impressions", "Their windows are open.", "short", _of_experiment("pending_impressions")
        ),
        _number(
            "Traffic mismatch",
            "How far traffic is from the policies that were served. The alert fires above 10%.",
            "percentunit",
            _of_experiment("traffic_mismatch_ratio"),
        ),
    ]


def _health_over_time() -> list[timeseries.Panel]:
    batches = f"sum by (le) (rate(bandit_batch_duration_seconds_bucket{{{_JOB}}}[$__rate_interval]))"
    delays = _rate("click_delay_seconds_bucket", _EXPERIMENT, "le")
    graphs = [
        (
            "Events read",
            "In all experiments. Some may be skipped: other records of a shared topic, or other metrics.",
            "cps",
            {
                "{{stream}}": _rate("read_events_total", _JOB, "stream"),
                "skipped {{stream}}": _rate("skipped_events_total", _JOB, "stream"),
            },
        ),
        (
            "Events dropped",
            "Invalid ones are in the dead letters topic. By unit, many duplicates and orphans are usual.",
            "cps",
            {"{{reason}} {{stream}}": _rate("dropped_events_total", _JOB, "stream, reason")},
        ),
        ("Click delay", "From impression to click.", "s", _quantiles(delays)),
        (
            "Consumer lag",
            "Records not yet read. On the internal topics, one record is a whole batch.",
            "short",
            {"{{topic}}": _of_job("consumer_lag_records", "topic", "sum")},
        ),
        (
            "Watermark delay",
            "Normally allowed_lateness, and up to max_outage more while a partition is silent.",
            "s",
            {"{{instance}}": _of_job("watermark_delay_seconds", "instance")},
        ),
        ("Batch time", "One turn of a worker's loop.", "s", _quantiles(batches)),
        (
            "Waiting clicks",
            "Their impression has not been read yet.",
            "short",
            {"clicks": _of_job("waiting_clicks")},
        ),
        (
            "Events held by the join",
            "They count towards max_memory, at which a worker stops.",
            "short",
            {"{{instance}}": _of_job("join_held_events", "instance")},
        ),
        ("Memory", "Resident.", "bytes", {"{{instance}}": f"process_resident_memory_bytes{{{_JOB}}}"}),
    ]
    return [_graph(*graph).min(0) for graph in graphs]


def _choice(label: str, series: str) -> dashboard.QueryVariable:
    variable = dashboard.QueryVariable(label).label(label.title()).datasource(_SOURCE)
    variable.query(f"label_values({series}, {label})").sort(model.VariableSort.ALPHABETICAL_ASC)
    return variable.refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)


def build_dashboard() -> model.Dashboard:
    board = dashboard.Dashboard("Bandit worker").uid("bandit-worker").tags(["bandit-worker"])
    board.refresh("10s").time("now-30m", "now").tooltip(model.DashboardCursorSync.CROSSHAIR)
    board.with_variable(dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus"))
    board.with_variable(_choice("job", "bandit_build_info"))
    board.with_variable(_choice("experiment", f"bandit_policy_version{{{_JOB}}}"))
    rows = {
        "Is it learning?": _learning(),
        "Posteriors": _posteriors(),
        "Results": _results(),
        "Pipeline health": [*_health_now(), *_health_over_time()],
    }
    for title, panels in rows.items():
        board.with_row(dashboard.Row(title))
        for panel in panels:
            board.with_panel(panel)
    built = board.build()
    for number, panel in enumerate(built.panels, 1):
        panel.id_val = number
    return built
