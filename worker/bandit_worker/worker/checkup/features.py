"""What a sample says about the features: how often each is absent or unlisted, and what would mend that."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from difflib import get_close_matches
from itertools import chain

import numpy as np

from bandit_worker.columns.kernel import Bools, Floats, Ints
from bandit_worker.config.experiment import Kind
from bandit_worker.config.mapping import path_setting
from bandit_worker.config.paths import Keys, Path
from bandit_worker.core.feature_values import ARM_FEATURE, UNLISTED, as_category, as_number, holder_of
from bandit_worker.core.limits import MAX_NAME_LENGTH
from bandit_worker.pipeline.formats.categories import Spellings
from bandit_worker.pipeline.ingest.validate import key_paths, search
from bandit_worker.worker.checkup.decoded import DecodedSample, Root
from bandit_worker.worker.checkup.finding import Finding, format_share, keys_of

_MOST_EXAMPLES, _MOST_EXAMPLE_BYTES, _SHOWN_VALUES = 500, 1 << 20, 5
_LEAST_SIMILARITY = 0.7
_MANY_VALUES, _NEARLY_UNIQUE = 30, 0.8


def feature_findings(decoded: DecodedSample) -> Iterator[Finding]:
    config, rows = decoded.config, decoded.rows
    mapping = config.mappings["impressions"]
    paths = mapping.feature_paths(config.model_features)
    in_use = {keys for path in chain(*mapping.paths.values(), paths.values()) for keys in path.chains()}
    for table, settings in config.experiments.items():
        if settings.arm_features and not settings.discovers:
            remedy = 'Only policy = "contextual" does.'
            yield Finding(
                "note", f"The policy of {table}, {settings.policy}, reads no arm_features. {remedy}"
            )
    for experiment, arms in decoded.arms.items():
        settings = config.settings_for(experiment)
        if not settings.model_features:
            if settings.features:
                yield Finding("note", f"The policy of {experiment}, {settings.policy}, reads no features.")
            continue
        own = np.flatnonzero(np.isin(rows.impressions["arm"], list(arms)))
        contexts = rows.contexts[own]
        for column, (name, kind) in enumerate(settings.model_features.items(), start=1):
            subject, values = f"The feature {name} of {experiment}", contexts[:, column]
            is_absent, is_unlisted = np.isnan(values), (values == UNLISTED) & (kind != "number")
            yield _summary(subject, kind, is_absent, is_unlisted)
            if kind == "category":
                holders = rows.impressions["arm"][own] if name.startswith(ARM_FEATURE) else own
                yield from _discovered(values[values >= 0], holders[values >= 0], rows.categories, name)
            elif is_unlisted.any():
                others = _commonest(_examples(decoded, own[is_unlisted]), paths[name])
                yield Finding("", f"  The commonest unlisted: {others}. Add those that matter to its list.")
            if is_absent.any():
                lacking, having = (_examples(decoded, own[each]) for each in (is_absent, ~is_absent))
                # What also comes beside the feature is not the feature under another name.
                beside = {path for event in having for path in key_paths(event)}
                yield Finding("", f"  {_remedy(name, kind, paths[name], lacking, in_use | beside)}")


def _summary(subject: str, kind: Kind, is_absent: Bools, is_unlisted: Bools) -> Finding:
    absent, unlisted, total = int(is_absent.sum()), int(is_unlisted.sum()), len(is_absent)
    text = f"{subject} is absent from {format_share(absent, total)} of {total:,} impressions"
    if isinstance(kind, tuple):
        text += f", and has an unlisted value in {format_share(unlisted, total)}"
    elif unlisted:
        share = format_share(unlisted, total)
        text += f", and is ignored in {share} for having over {MAX_NAME_LENGTH} characters"
    return Finding(
        "problem" if 2 * (absent + unlisted) > total else "note" if absent or unlisted else "ok", f"{text}."
    )


def _discovered(keys: Floats, holders: Ints, spellings: Spellings, name: str) -> Iterator[Finding]:
    """`holders` says whose value each is: an impression's, or an arm's."""
    counts = Counter(keys.astype(np.int64).tolist())
    if not counts:
        return
    texts = [spellings[key] for key, _ in counts.most_common()]
    more = " and others." if len(texts) > _SHOWN_VALUES else "."
    yield Finding("", f"  It has {len(texts):,} distinct value(s): {_quoted(texts)}{more}")
    if len(texts) < _MANY_VALUES:
        return
    remedies = []
    if len(texts) > _NEARLY_UNIQUE * len(np.unique(holders)):
        holder = "arm" if name.startswith(ARM_FEATURE) else "impression"
        remedies.append(
            f"Nearly every {holder} has its own {name}, as with an id, so it teaches nothing about others. "
            "Remove it, or send something coarser."
        )
    if all(as_number(each) is not None for each in texts[:_MOST_EXAMPLES]):
        remedies.append(
            f'The values of {name} are numbers. If they are amounts and not codes, declare it "number".'
        )
    if remedies:
        yield Finding("note", " ".join(remedies))


def _examples(decoded: DecodedSample, rows: Ints) -> list[Root]:
    """Drawn at random, since a stride could fall in step with the events."""
    roots, size = [], 0
    for at in np.random.default_rng(0).choice(rows, min(len(rows), _MOST_EXAMPLES), replace=False):
        found = decoded.event("impressions", at)
        roots.append(found.root)
        if (size := size + found.record_bytes) > _MOST_EXAMPLE_BYTES:
            break
    return roots


def _commonest(events: list[Root], path: Path) -> str:
    counts = Counter(as_category(search(path, event)) for event in events)
    del counts[None]
    return _quoted([str(value) for value, _ in counts.most_common(_SHOWN_VALUES)])


def _quoted(values: list[str]) -> str:
    return ", ".join(json.dumps(each[:60], ensure_ascii=False) for each in values[:_SHOWN_VALUES])


def _bare(key: str) -> str:
    return re.sub(r"[\W_]", "", key.casefold())


def _likeliest(name: str, candidates: list[Keys], *spellings: str) -> Keys | None:
    """A key of that name, or else a value inside one, or else the nearest spelling."""
    wanted = sorted(map(_bare, (name, *spellings)))
    # "device_type" and "device.type" are also the last two keys of a path.
    endings = {_bare("".join(each[-size:])): each for size in (2, 1) for each in reversed(candidates)}
    named = (endings[word] for word in wanted if word in endings)
    inside = (each for each in candidates if any(_bare(key) in wanted for key in each))
    alike = (match for word in wanted for match in get_close_matches(word, endings, 1, _LEAST_SIMILARITY))
    return next(chain(named, inside, map(endings.__getitem__, alike)), None)


def _remedy(name: str, kind: Kind, path: Path, lacking: list[Root], taken: set[Keys]) -> str:
    if unreadable := _commonest(lacking, path):
        if kind == "category":
            return f"These count as absent: {unreadable}."
        return f"These are not numbers: {unreadable}. Send a number, or list the feature's categories."
    counts = Counter(each for event in lacking for each in key_paths(event) if each not in taken)
    found = _likeliest(holder_of(name)[1], [each for each, _ in counts.most_common()], *path.keys[-1:])
    if found is None:
        return f"They have nothing at {path}. One has {keys_of(lacking[0])}."
    seen, setting = Path.of_keys(found), path_setting(name, found)
    remedy = f"If that is it, put {setting} in [fields.impression]."
    return f"They have nothing at {path}, but {seen.text:.200}. {remedy}"
