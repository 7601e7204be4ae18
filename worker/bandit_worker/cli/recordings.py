"""The commands `record`, `play`, `replay` and `import`."""

import sys
from contextlib import nullcontext
from pathlib import Path

from bandit_worker.cli.outputs import check_writable
from bandit_worker.cli.progress import ProgressDisplay
from bandit_worker.cli.status import print_status
from bandit_worker.cli.text import printable
from bandit_worker.config import Config
from bandit_worker.offline.recordings.deploy import check_deployable, deploy_replay
from bandit_worker.offline.recordings.folder import open_recording
from bandit_worker.offline.recordings.importers.dsjson import import_dsjson
from bandit_worker.offline.recordings.importers.obd import import_obd
from bandit_worker.offline.recordings.joined import RowCollector, wanted_features
from bandit_worker.offline.recordings.play import play
from bandit_worker.offline.recordings.readers.topics import open_topics
from bandit_worker.offline.recordings.record import Bounds, record
from bandit_worker.offline.replay import Replay
from bandit_worker.worker.warm_up import keep_freed_memory


def run_record(
    config: Path, recording: Path, since: str | None, until: str | None, offsets: list[str]
) -> None:
    with ProgressDisplay() as display:
        metadata = record(Config.load(config), recording, Bounds(since, until, offsets), display.progress)
    spans = [
        f"{sum(end - start for start, end in each.offsets):,} of {each.name}"
        for each in metadata.topics.values()
    ]
    print(f"{recording} holds these offsets: {', '.join(spans)}.")


def run_play(config: Path, recording: Path, append: bool, speed: float | None) -> None:
    with ProgressDisplay() as display:
        written = play(
            Config.load(config), recording, append, speed, display.rejections.add, display.progress
        )
    print(f"Wrote {' and '.join(f'{count:,} records to {topic}' for topic, count in written.items())}.")


def run_replay(config: Path, recording: Path | None, json: bool, rows: Path | None, deploy: bool) -> None:
    settings = Config.load(config)
    check_writable(rows)
    keep_freed_memory()
    collector = RowCollector(settings, wanted_features(settings), in_full=True) if rows else None
    with ProgressDisplay() as display:
        opening = (
            nullcontext(open_recording(settings, recording, display.progress))
            if recording
            else open_topics(settings)
        )
        with opening as source:
            if deploy:
                check_deployable(settings, source.metadata)
            replay = Replay(settings, source, display.rejections.add, collector).run(display.progress)
    if rows and collector:
        joined = collector.finish(replay.clicks_until)
        joined.impressions.write_parquet(rows, metadata={"bandit_worker_joined_rows": "1"})
    print_status(replay.status(), json)
    if deploy:
        origin = "where the replay ended" if deploy_replay(replay) else "the start of the topics"
        print(f"Group {settings.kafka.group} is ready. `run` will go on from {origin}.", file=sys.stderr)


def run_import(log_format: str, file: Path, recording: Path) -> None:
    with ProgressDisplay() as display:
        imported = {"obd": import_obd, "dsjson": import_dsjson}[log_format](file, recording, display.progress)
    print(
        f"Wrote {imported.impressions:,} impressions, {imported.clicks:,} clicks "
        f"and bandit.toml to {recording}."
    )
    for note in imported.notes:
        print(printable(note), file=sys.stderr)
