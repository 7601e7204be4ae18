"""A catalogue of 100,000 products under `contextual`: the cost of learning, following and choosing."""

import os
import random
import statistics
import time
from contextlib import closing
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property, partial

import numpy as np
import polars as pl
from scipy import special

from bandit_worker import Selector
from bandit_worker.decision.sketch import write_sketches
from benchmarks.rig import Group, Rig
from benchmarks.throughput import CONTEXTUAL_LOOP, race
from benchmarks.workload import Workload, fill

EXPERIMENT, OFFERED, SLOTS = "home-banner", 200, 6
_CONTEXT = {"country": 30, "device": 3, "interest": 20}  # how many categories each has
_BRANDS, _FOLLOWED_S, _REQUESTS, _PARSED_REQUESTS, _VW_EXAMPLES = 500, 30, 500, 20, 20_000


@dataclass(frozen=True)
class Catalogue(Workload):
    """Every product is as often shown, and each impression has the sketch of a shortlist of 200."""

    impressions: int = 1_000_000
    arms: int = 100_000

    def config(self, policy="contextual"):
        categories = "".join(f'{name} = "category", ' for name in _CONTEXT)
        return (
            f'[experiments.{EXPERIMENT}]\npolicy = "{policy}"\nfeatures = {{ {categories}age = "number" }}\n'
            'arm_features = { brand = "category", genre = "category", price = "number" }\n'
        )

    @cached_property
    def products(self) -> pl.DataFrame:
        rng = np.random.default_rng(4)
        brands, genres = (rng.integers(count, size=self.arms) for count in (_BRANDS, _CONTEXT["interest"]))
        return pl.DataFrame(
            {"brand": brands, "genre": genres, "price": rng.uniform(5, 100, self.arms).round(2)}
        )

    @cached_property
    def shown(self) -> pl.DataFrame:
        """Visitors like the genre of their interest, and those on the first device mind the price."""
        rng, rows = np.random.default_rng(5), Workload.shown.func(self)
        context = {name: rng.integers(count, size=len(rows)) for name, count in _CONTEXT.items()}
        rows = rows.hstack(self.products[rows["arm"]]).with_columns(
            **context, age=rng.integers(18, 80, len(rows))
        )
        liking = (rows["interest"] == rows["genre"]) - (rows["device"] == 0) * rows["price"] / 100
        own = rng.normal(0, 0.3, _BRANDS)[rows["brand"]] + rng.normal(0, 0.2, self.arms)[rows["arm"]]
        rates = special.expit(special.logit(self.click_rate) + own + liking.to_numpy())
        return rows.with_columns(is_clicked=rng.random(len(rows)) < rates)

    def _impression(self):
        names = [f"arm-{number}" for number in range(self.arms)]
        shortlists = (names[start : start + OFFERED] for start in range(0, self.arms, OFFERED))
        sketches = pl.Series([write_sketches(each, each[:1], os.urandom)[0] for each in shortlists])
        template = (
            '%,"context":{' + "".join(f'"{name}":"{name}-%",' for name in _CONTEXT) + '"age":%},'
            '"arm_features":{"brand":"brand-%","genre":"genre-%","price":%},"eligible_sketch":"%"}'
        )
        usual, sketch = super()._impression().str.head(-1), pl.lit(sketches).gather(pl.col("arm") // OFFERED)
        return fill(template, usual, *_CONTEXT, "age", "brand", "genre", "price", sketch)


class Requests:
    """Each has a visitor and a shortlist of its own, so that nothing is gained by remembering the last."""

    def __init__(self, workload: Catalogue) -> None:
        self.products = {
            f"arm-{number}": {"brand": f"brand-{brand}", "genre": f"genre-{genre}", "price": price}
            for number, (brand, genre, price) in enumerate(workload.products.rows())
        }
        self._names, self._rng = list(self.products), random.Random(0)

    def draw(self, offered: int = OFFERED) -> tuple[dict, dict]:
        context = {name: f"{name}-{self._rng.randrange(count)}" for name, count in _CONTEXT.items()}
        eligible = {name: self.products[name] for name in self._rng.sample(self._names, offered)}
        return context | {"age": self._rng.randrange(18, 80)}, eligible


def median_us(decide, requests) -> float:
    """Of CPU. Each decision must be of different arms."""
    times = []
    for request in requests:
        started = time.thread_time()
        slate = decide(*request)
        times.append(time.thread_time() - started)
        if len(set(slate)) != SLOTS:
            raise RuntimeError(f"A slate of {SLOTS} is {slate}.")
    return statistics.median(times) * 1e6


def _as_text(features: dict) -> str:
    return " ".join(f"{name}:{value}" for name, value in features.items())


def time_vowpal_wabbit(workload: Catalogue, requests: Requests, count: int) -> dict[str, float]:
    """Each product's line is made beforehand. Only `--ccb_explore_adf` gives every slot's propensity."""
    from vowpalwabbit import Workspace

    lines = {name: f"|a {name} {_as_text(features)}" for name, features in requests.products.items()}
    ranker = Workspace("--cb_explore_adf --squarecb -q ua -b 22 --quiet")
    slots = Workspace("--ccb_explore_adf -q ua -b 22 --quiet")
    for row in workload.shown.head(_VW_EXAMPLES).iter_rows(named=True):
        shared = "shared |u " + _as_text(
            {name: f"{name}-{row[name]}" for name in _CONTEXT} | {"age": row["age"]}
        )
        label, line = f"0:{-row['is_clicked']}:1", lines[f"arm-{row['arm']}"]
        ranker.learn([shared, f"{label} {line}"])
        slots.learn([f"ccb {shared}", f"ccb action {line}", f"ccb slot {label} |"])
    rng, slot_lines = np.random.default_rng(0), {name: f"ccb action {line}" for name, line in lines.items()}

    def sample(examples):
        chances = np.array(ranker.predict(examples))
        return np.argpartition(rng.exponential(size=len(chances)) / (chances + 1e-12), SLOTS)[:SLOTS].tolist()

    def from_text(context, eligible):
        return sample([f"shared |u {_as_text(context)}", *map(lines.get, eligible)])

    def by_slot(context, eligible):
        examples = [
            f"ccb shared |u {_as_text(context)}",
            *map(slot_lines.get, eligible),
            *["ccb slot |"] * SLOTS,
        ]
        return [each[0][0] for each in slots.predict(examples)]

    fresh = [requests.draw() for _ in range(count)]
    parsed = [
        (ranker.parse([f"shared |u {_as_text(context)}", *map(lines.get, eligible)]),)
        for context, eligible in fresh[:_PARSED_REQUESTS]
    ]
    return {
        "--cb_explore_adf": median_us(from_text, fresh),
        "--ccb_explore_adf": median_us(by_slot, fresh),
        "--cb_explore_adf, all parsed beforehand": median_us(sample, parsed * (count // len(parsed))),
    }


def follow(group: Group, selector: Selector, workload: Catalogue, requests: Requests, seconds: float) -> None:
    """It sends a slate four times a second, so that the worker goes on publishing. That is in the CPU too."""
    versions, sent, last_s = set(), 0, workload.clicked["time"].max() / 1000
    asked = [requests.draw() for _ in range(round(4 * seconds))]
    started_s, cpu_s = time.monotonic(), time.process_time()
    for request in asked:
        now = {"timestamp": datetime.fromtimestamp(last_s + time.monotonic() - started_s, UTC)}
        slate = selector.select_slate(EXPERIMENT, SLOTS, *request)
        sent += SLOTS * selector.send([each.model_copy(update=now) for each in slate])
        versions.add(slate[0].policy_version)
        time.sleep(0.25)
    cpu_s, seconds, followed = time.process_time() - cpu_s, time.monotonic() - started_s, len(versions) - 1
    group.wait_for_counts(workload.counts[0] + sent, *workload.counts[1:])
    print(
        f"a follower: {cpu_s / seconds:.1%} of a core for {followed} policies in {seconds:.0f} s, "
        f"so {cpu_s / max(followed, 1):.1%} at one a second"
    )


def measure_serving(rig: Rig, workload: Catalogue) -> None:
    requests, count = Requests(workload), max(round(_REQUESTS * rig.scale), 2)
    with rig.loaded(workload) as topics, rig.group(topics, workload.config()) as group:
        group.start()
        group.wait_for_counts(*workload.counts)
        group.check_totals(workload)
        (size,), (now,), (peak,) = map(len, group.published()), group.mib(), group.mib("VmHWM")
        print(f"the policy: {size:,} bytes; the worker: {now:,.0f} MiB, and {peak:,.0f} at its peak")
        with closing(Selector.connect(group.config, wait_s=60)) as selector:
            follow(group, selector, workload, requests, max(_FOLLOWED_S * rig.scale, 1))
    choose = partial(selector.select_slate, EXPERIMENT, SLOTS)
    for offered in (20, 200, 20_000):
        slate = choose(*requests.draw(min(offered, workload.arms)))
        size = max(len(each.model_dump_json(exclude_none=True)) for each in slate)
        print(f"an impression among {offered:,} eligible arms: {size:,} bytes")
    ours = median_us(
        lambda *request: [each.arm for each in choose(*request)], [requests.draw() for _ in range(count)]
    )
    print(f"{SLOTS} of {OFFERED}, µs of CPU: Selector {ours:,.0f}", flush=True)
    for name, theirs in time_vowpal_wabbit(workload, requests, count).items():
        print(f"  Vowpal Wabbit {name}: {theirs:,.0f}, of which Selector takes {ours / theirs:.2f}")


def catalogue(rig: Rig) -> None:
    """100,000 products: the worker and `Selector` against Vowpal Wabbit, and the sizes of things."""
    parts = {
        "learning": partial(
            race, rig, "learning", Catalogue(), CONTEXTUAL_LOOP, "catalogue", policy="contextual"
        ),
        "serving": partial(measure_serving, rig, rig.sized(Catalogue())),
    }
    for part in rig.chosen(parts).values():
        part()
