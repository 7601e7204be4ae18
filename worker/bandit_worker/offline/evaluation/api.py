"""`evaluate`, for a data frame or a recording."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from pydantic import ValidationError
from threadpoolctl import threadpool_limits

from bandit_worker.config import Config
from bandit_worker.config.fields import FieldsConfig
from bandit_worker.core.errors import BanditError
from bandit_worker.core.feature_values import ARM_FEATURE
from bandit_worker.decision.sketch import WINDOW
from bandit_worker.messages.dead_letter import DeadLetter
from bandit_worker.messages.problems import describe_problems
from bandit_worker.messages.status import EventCounts
from bandit_worker.offline.evaluation.candidates import arms_of, as_candidate, features_of
from bandit_worker.offline.evaluation.evaluator import Evaluator
from bandit_worker.offline.evaluation.log import BanditLog, make_log, usable_rows
from bandit_worker.offline.evaluation.options import Options
from bandit_worker.offline.evaluation.results import Evaluation
from bandit_worker.offline.evaluation.reward_model import Design, RewardModel
from bandit_worker.offline.progress import OnProgress, ignore_progress
from bandit_worker.offline.recordings.arm_table import read_arm_features
from bandit_worker.offline.recordings.folder import open_recording
from bandit_worker.offline.recordings.joined import JoinedRows, RowCollector
from bandit_worker.offline.recordings.readers.spelling import as_numbers, as_times
from bandit_worker.offline.replay import Replay

_UNNAMED = "log"
_TOLERATED_UNDESCRIBED = 0.01
OnInvalid = Callable[[DeadLetter], None]


def evaluate(
    log: Any,
    candidates: Iterable[str] | Mapping[str, Any] = (),
    *,
    config: Config | None = None,
    experiment: str | None = None,
    features: Iterable[str] = (),
    arm_features: Any = None,
    reward_model: Any = None,
    truth: Mapping[str, Any] | None = None,
    on_invalid: OnInvalid = lambda _: None,
    on_progress: OnProgress = ignore_progress,
    **options: Any,
) -> Evaluation:
    """Estimate what each candidate would have earned. docs/evaluate.md explains every argument.

    `log` is a recording's folder, or a data frame with the columns arm, reward and propensity.
    """
    try:
        settings = Options.model_validate(options)
    except ValidationError as error:
        raise BanditError(describe_problems(error)) from None
    folder = Path(log) if isinstance(log, str | os.PathLike) else None
    frame, clicks, events = pl.DataFrame() if folder else _as_log(log, config), None, None
    if folder and config is None:
        raise BanditError("A recording needs the config that its events were sent for. Pass `config`.")
    config = config or _config_for(frame, experiment)
    name = config.choose_experiment(experiment)
    own = config.settings_for(name)
    names = [candidates] if isinstance(candidates, str) else list(candidates)
    given = candidates if isinstance(candidates, Mapping) else {each: each for each in names}
    usual = {each: each for each in (own.policy, "random", *config.variants)}
    chosen = {label: as_candidate(each, config, name) for label, each in (given or usual).items()}
    if unknown := sorted((truth or {}).keys() - chosen.keys()):
        raise BanditError(f"A true value is given for {unknown[0]!r}, which is not a candidate.")

    wanted = {feature: kind == "number" for feature, kind in own.declared_features.items()}
    for needs in map(features_of, chosen.values()):
        wanted |= {feature: is_number and wanted.get(feature, True) for feature, is_number in needs.items()}
    wanted = dict.fromkeys(features, False) | wanted
    replay = partial(_replayed, config, on_invalid, on_progress)
    truths = {label: _true_value(each, name, config, replay) for label, each in (truth or {}).items()}
    if folder:
        arm_features = read_arm_features(folder) if arm_features is None else arm_features
        (frame, clicks), events = replay(folder, wanted)
    kept, notes = usable_rows(frame, name, own)
    of_arms = {
        key.removeprefix(ARM_FEATURE): wanted.pop(key) for key in list(wanted) if key.startswith(ARM_FEATURE)
    }
    table = None if arm_features is None else _as_frame(arm_features)
    more_arms = [arm for each in chosen.values() for arm in arms_of(each)]
    rows = make_log(frame, kept, wanted, more_arms, clicks, table, of_arms)
    del frame, kept
    is_binary = own.reward == "bernoulli"
    if is_binary and ((rows.reward != 0) & (rows.reward != 1)).any():
        raise BanditError('Some rewards are not 0 or 1. Set reward = "poisson" or "gaussian" in the config.')
    notes += _gaps(rows, of_arms)
    if events and (invalid := events.impressions.invalid + events.clicks.invalid):
        notes.append(f"{invalid:,} records are invalid and are left out.")
    # The matrices are small, and threads that spin while they wait cost more than they save.
    with threadpool_limits(1, "blas"):
        model = RewardModel(Design(rows, reward_model is None), is_binary, reward_model, on_progress)
        result = Evaluator(model, own, settings, on_progress).compare(name, chosen, truths, notes)
    return result.model_copy(update={"events": events})


def _gaps(log: BanditLog, arm_features: Iterable[str]) -> Iterator[str]:
    """What the log does not say."""
    for each in log.contexts.get_columns():
        if each.null_count() == len(each):
            yield f"The feature {each.name!r} has no value in any row."
    described = log.catalogue.versions
    for name in arm_features:
        if name not in described or not described[name].count():
            yield f"The arms' feature {name!r} has no value in any row, or in a table of the arms."
    if arm_features and described.width and (share := log.undescribed_share()) > _TOLERATED_UNDESCRIBED:
        yield (
            f"{share:.0%} of the eligible arms have no known features, since no other row shows them. A "
            "candidate would know more when live. List every arm in item_context.csv, or in `arm_features`."
        )
    if count := len(log.offers.windowed_rows):
        yield (
            f"{count:,} rows name only {WINDOW} of their eligible arms. There a candidate is judged on "
            f"choosing among a random {WINDOW}, which is exact for `random` and understates a good policy."
        )


def _as_frame(table: Any) -> pl.DataFrame:
    return table.collect() if isinstance(table, pl.LazyFrame) else pl.DataFrame(table, strict=False)


def _as_log(table: Any, config: Config | None) -> pl.DataFrame:
    frame, fields = _as_frame(table), config.fields if config else FieldsConfig()
    formats = {"timestamp": fields.impression.time_format, "reward_time": fields.click.time_format}
    return frame.with_columns(
        as_times(frame[name], formats[name]) for name in formats if name in frame.columns
    )


def _config_for(frame: pl.DataFrame, experiment: str | None) -> Config:
    rewards = as_numbers(frame.get_column("reward", default=pl.Series([0])))
    settings = {"reward": "bernoulli" if rewards.is_in([0.0, 1.0]).all() else "gaussian"}
    named = frame.get_column("experiment", default=pl.Series([_UNNAMED])).drop_nulls().unique().to_list()
    names = [experiment] if experiment else named or [_UNNAMED]
    return Config.from_table({"experiments": dict.fromkeys(names, settings)})


def _replayed(
    config: Config, on_invalid: OnInvalid, on_progress: OnProgress, folder: Path, features: Mapping[str, bool]
) -> tuple[JoinedRows, EventCounts]:
    recording = open_recording(config, folder, on_progress)
    collector = RowCollector(config, features, in_full=False)
    replay = Replay(config, recording, on_invalid, collector, learns=False).run(on_progress)
    events, clicks_until = replay.driver.events, replay.clicks_until
    del replay  # with the join's memory, before the rows need theirs
    return collector.finish(clicks_until), events


def _true_value(
    given: Any, experiment: str, config: Config, replay: partial[tuple[JoinedRows, EventCounts]]
) -> float:
    """A number, or the mean reward of a log that the candidate itself wrote."""
    if isinstance(given, int | float):
        if not np.isfinite(given):
            raise BanditError(f"A true value of {given} is not a number.")
        return float(given)
    is_folder = isinstance(given, str | os.PathLike)
    frame = replay(Path(given), {})[0].impressions if is_folder else _as_log(given, config)
    frame = frame.with_columns(propensity=pl.lit(1.0), arm=pl.lit(""))  # its own value needs neither
    rows = make_log(frame, usable_rows(frame, experiment, config.settings_for(experiment))[0], (), (), None)
    return float(np.average(rows.reward, weights=rows.sample_weight))
