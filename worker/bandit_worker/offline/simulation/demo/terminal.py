"""Runs the demo, narrates it on the terminal, and saves its picture."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from itertools import count, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure
from rich.console import Console
from rich.text import Text

from bandit_worker.bandits.diagnostics.true_regret import true_regret
from bandit_worker.log.kafka.local import HOST, NoLocalKafkaError, free_ports
from bandit_worker.offline import charts
from bandit_worker.offline.simulation.demo.backends import Exchange, through_kafka, without_kafka
from bandit_worker.offline.simulation.demo.website import (
    CLICK_RATES,
    STEPS_PER_SECOND,
    WORLD,
    next_events,
    start_visitors,
)
from bandit_worker.worker.monitoring.server import page_address

_BAR_WIDTH = 24


class Moment(NamedTuple):
    seconds: float
    visitors: int
    shares: list[float]
    """Of the visitors since the moment before."""
    regret: float
    regret_of_even_split: float


def run_demo(seconds: int, plot: Path, in_process: bool, keep_running: bool) -> None:
    console = Console(highlight=False, markup=False, soft_wrap=True)
    pages = ", ".join(f"{page} {rate}" for page, rate in CLICK_RATES.items())
    console.print(f"Three pages with click rates that the worker does not know: {pages}.")
    (port,) = free_ports(1)
    with ExitStack() as stack:
        exchange: Exchange | None = None
        if not in_process:
            console.print("Starting Kafka and a worker. The first run also compiles, which takes a while.")
            try:
                exchange = stack.enter_context(through_kafka(port))
            except NoLocalKafkaError as error:
                console.print(str(error))
        if exchange is None:
            console.print("Running in-process, without Kafka.")
            exchange = stack.enter_context(without_kafka(port))
        console.print(
            f"Watch it at {page_address(HOST, port)}" + " (--keep-running keeps it up)" * (not keep_running)
        )
        console.print(f"\n{'':16}{'share of traffic':<{_BAR_WIDTH + 26}}clicks lost")
        console.print(
            f"time  visitors  {'':{_BAR_WIDTH}}{''.join(f'{page:>8}' for page in CLICK_RATES)}  bandit  "
            "even split"
        )
        visits, moments = _visit(exchange, seconds), []
        for moment in islice(visits, seconds):
            moments.append(moment)
            console.print(_line(moment))
        _save_plot(moments, plot)
        last = moments[-1]
        console.print(
            f"\nThe bandit lost {last.regret:.0f} clicks on {last.visitors:,} visitors. "
            f"An even split would have lost {last.regret_of_even_split:.0f}.\nSaved the plot as {plot}."
        )
        if keep_running:
            with suppress(KeyboardInterrupt):
                console.print(f"Visitors keep coming to {page_address(HOST, port)} until you press Ctrl-C.")
                for _ in visits:
                    pass


def _visit(exchange: Exchange, seconds: int) -> Iterator[Moment]:
    """One moment a second, without end. Traffic grows for the first `seconds`."""
    visitors, policy = start_visitors(np.random.default_rng(0)), exchange([], [])
    started_s, shown = time.monotonic(), np.zeros(len(CLICK_RATES), np.int64)
    for second in count(1):
        before = shown
        for step in range(STEPS_PER_SECOND):
            # Traffic starts slowly, or the learning would be over before anyone saw it.
            arrived, *events = next_events(visitors, 2 + 24 * min(second, seconds) // seconds, policy)
            policy, shown = exchange(*events), shown + arrived
            time.sleep(max(started_s + second - 1 + (step + 1) / STEPS_PER_SECOND - time.monotonic(), 0))
        shares = (shown - before) / (shown - before).sum()
        regret = true_regret(WORLD.best_means, WORLD.means, shown).sum()
        even_split = true_regret(WORLD.best_means, WORLD.means.mean(), shown).sum()
        yield Moment(second, int(shown.sum()), shares.tolist(), regret, even_split)


def _line(moment: Moment) -> Text:
    widths = np.diff(np.round(np.cumsum(moment.shares) * _BAR_WIDTH), prepend=0).astype(int)
    letters = [page[-1] * width for page, width in zip(CLICK_RATES, widths, strict=True)]
    bar = zip(letters, charts.COLOURS, strict=False)
    shares = "".join(f"{share:8.0%}" for share in moment.shares)
    lost = f"{moment.regret:8.1f}{moment.regret_of_even_split:12.1f}"
    return Text.assemble(f"{moment.seconds:3.0f}s{moment.visitors:10,}  ", *bar, shares, lost)


@charts.styled
def _save_plot(moments: list[Moment], path: Path) -> None:
    figure = Figure(figsize=(11, 3.8))
    traffic, regret = figure.subplots(1, 2)
    seconds, _, shares, lost, even_split = map(np.array, zip(*moments, strict=True))
    seconds, lost, even_split = (np.append(0, each) for each in (seconds, lost, even_split))
    labels = [f"{page} (click rate {rate})" for page, rate in CLICK_RATES.items()]
    charts.add_legend(traffic, charts.draw_traffic(traffic, seconds, labels, shares.T), is_beside=True)
    legend = charts.draw_regret(regret, seconds, ("even split", even_split), [("bandit", lost[None])])
    charts.add_legend(regret, legend)
    traffic.set(title="Share of traffic", xlabel="seconds")
    regret.set(title="Clicks lost against the best page", xlabel="seconds")
    figure.savefig(path)
