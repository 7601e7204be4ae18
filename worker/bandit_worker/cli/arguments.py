"""Every command's arguments."""

import argparse
from collections.abc import Callable
from pathlib import Path

_SUMMARIES = {
    "demo": "Watch the whole loop with simulated visitors.",
    "visit": "Send the demo's simulated visitors to a broker until stopped. CONFIG must be the demo's.",
    "kafka": "Run a local Apache Kafka for trying things out.",
    "init": "Write a config from a sample of your impressions and clicks, and check it.",
    "run": "Run the worker.",
    "check": "Check the config, the connection, the topics and a sample of events. Changes nothing.",
    "status": "Show the current policies and counts.",
    "letters": "Print the dead letters, or send their records again.",
    "control": "Freeze, roll back, ship, mend or end one running experiment.",
    "record": "Copy the topics to disk. Run it again to resume, or to add what is new.",
    "play": "Write a recording to the input topics.",
    "replay": "Run the worker's logic over a recording, or over the topics. Publishes nothing.",
    "evaluate": "Estimate what other policies would have earned on a recording.",
    "simulate": "Compare policies on simulated traffic: how long will a test take, and what will it save?",
    "serve": "Serve decisions over HTTP.",
    "import": "Convert a public log into a recording, with a config that fits it.",
}


def _between(least: int, most: int) -> Callable[[str], int]:
    def number(text: str) -> int:
        if not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(f"must be between {least} and {most}")
        return int(text)

    return number


def _describe_simulate(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("config", type=Path, nargs="?", metavar="CONFIG", help="supplies the settings and the arms")
    add("--experiment", metavar="NAME", help="which one, if CONFIG has several")
    add("--rates", action="append", help="each arm's true mean reward, as in 0.04,0.05 or old=4%%,new=5%%")
    add("--traffic", help="visitors for each s, m, h or d (default: 1000/h)")
    add("--duration", help="default: 14d, or 2d with context")
    add(
        "--delay",
        action="append",
        help="how long a click typically takes (default: a tenth of the attribution window)",
    )
    add("--deviation", action="append", help="the standard deviation of a gaussian reward")
    add("--returning", metavar="SHARE", help="of a unit experiment's visits, by known units (default: 50%%)")
    add("--scenario", metavar="NAME", help="a built-in world instead, such as steady, segments or catalogue")
    add("--policy", dest="policies", action="append", metavar="NAME", help="repeat it to compare several")
    add(
        "--runs",
        type=_between(1, 10_000),
        help="for each policy (default: 20, or 2 of a scenario or with context)",
    )
    add("--seed", type=_between(0, 2**32), default=0, help="default: 0")
    add("--plot", type=Path, metavar="FILE", help="default: bandit-simulation.png, or none with --json")
    command.epilog = (
        "For a watched metric, repeat --rates, --delay or --deviation, as in --rates refund:2%,3%. "
        "For a segment, repeat --rates, as in --rates 'country=de,age<35:6%,4%'."
    )


def _positive(text: str) -> float:
    if not 0 < float(text) < float("inf"):
        raise argparse.ArgumentTypeError("must be above 0")
    return float(text)


def _describe_record(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("--since", metavar="TIME", help="a record time such as 2027-01-02T09:00Z, or an age such as 7d")
    add("--until", metavar="TIME", help="the same (default: where the topics end now)")
    add("--offsets", action="append", default=[], metavar="[TOPIC[:PARTITION]=]FIRST..END", help="repeatable")


def _describe_replay(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("recording", type=Path, nargs="?", metavar="RECORDING", help="default: the topics as they stand")
    add("--rows", type=Path, metavar="FILE", help="write the joined rows as Parquet")
    add(
        "--deploy",
        action="store_true",
        help="store the result for kafka.group, which must be new, to run from",
    )


def _describe_evaluate(command: argparse.ArgumentParser) -> None:
    add, kinds = command.add_argument, "a policy, a variant, frozen:NAME, arm:ARM, slate:A,B,C or FILE.json"
    add("--policy", dest="policies", action="append", default=[], metavar="NAME", help=f"{kinds}; repeatable")
    add("--experiment", metavar="NAME", help="which one, if CONFIG has several")
    add("--report", type=Path, metavar="FILE", help="write an HTML page")
    add("--truth", action="append", default=[], metavar="[NAME=]VALUE", help="a candidate's true value")
    add("--on-policy", action="append", default=[], metavar="[NAME=]RECORDING", help="a log that it wrote")
    add("--batch-size", type=int, metavar="N", help="matched rows between updates (default: 10, growing)")
    add("--train-share", type=float, metavar="SHARE", help="what a frozen one learns from (default: 0.3)")
    add("--resamples", type=int, metavar="N", help="of the bootstrap (default: 2000)")
    add("--force-bootstrap", action="store_true", help="even with too few clicks for it to be valid")
    add("--switch-threshold", type=_positive, metavar="WEIGHT", help="for Switch-DR (default: sqrt(rows))")
    add("--shrinkage", type=_positive, metavar="LAMBDA", help="for DR-os (default: rows)")
    add("--clip", type=_positive, metavar="WEIGHT", help="also give IPW and DR with weights clipped to this")
    add("--seed", type=int, help="default: 0")


def _describe_init(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("impressions_topic", metavar="IMPRESSIONS", help="the topic of impressions")
    add("clicks_topic", nargs="?", metavar="CLICKS", help="the topic of clicks (default: the same one)")
    add("--bootstrap-servers", metavar="HOST:PORT", help="default: localhost:9092")
    add("--registry", metavar="URL", help="the schema registry, for Avro and Protobuf")
    add("--experiment", metavar="NAME", help="its name, if the events have none (default: main)")
    add("--output", type=Path, default=Path("bandit.toml"), metavar="FILE", help="default: bandit.toml")
    add("--force", action="store_true", help="replace the file if it exists")
    add("--no-input", action="store_true", help="ask nothing, and mark the guesses in the file")
    add = command.add_argument_group("to settle what it cannot tell").add_argument
    add("--id", action="append", default=[], metavar="PATH", help="of an impression; repeat it for each part")
    add("--id-in-clicks", action="append", default=[], metavar="PATH", help="where a click has that id")
    add("--arm", metavar="PATH", help="what was shown")
    add("--each", metavar="PATH", help="a list in which each element, _item, is an impression")
    add("--impressions-where", metavar="TEST", help="which records are impressions, as in \"type == 'view'\"")
    add("--clicks-where", metavar="TEST", help="which records are clicks")
    add("--time-format", metavar="FORMAT", help="as for strptime")
    command.epilog = "To sign in, set variables such as BANDIT_KAFKA__SASL_PASSWORD. No secret is written."


def _describe_control(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    actions = ("freeze", "resume", "rollback", "ship", "exclude", "reset", "archive")
    add("experiment", metavar="EXPERIMENT")
    add("action", choices=actions, metavar="ACTION", help=", ".join(actions))
    add("--to", metavar="TIME", help="for rollback: a time such as 2027-01-02T09:00Z, or an age such as 2h")
    add("--arm", help="for ship: the arm that gets all traffic")
    add("--since", metavar="TIME", help="for exclude: where the span begins, as a time or an age")
    add("--until", metavar="TIME", help="for exclude: where it ends (default: now)")
    add("--author", metavar="NAME", help="who is listed with the action (default: your user name)")
    add("--yes", action="store_true", help="do not ask before exclude, reset or archive")


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="bandit-worker",
        description="Reads impressions and clicks from Kafka, and publishes a bandit policy.",
    )
    choices = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, function: str, *paths: str, json: bool = False) -> argparse.ArgumentParser:
        """`function` is `module:function` of this package."""
        command = choices.add_parser(name, help=_SUMMARIES[name], description=_SUMMARIES[name])
        command.set_defaults(function=function)
        meanings = {"config": "the TOML file", "recording": "a folder of impressions and clicks"}
        for path in paths:
            command.add_argument(path, type=Path, metavar=path.upper(), help=meanings[path])
        if json:
            command.add_argument("--json", action="store_true", help="print one JSON document")
        command.add_argument(
            "-v", "--verbose", action="store_true", help="also log the Kafka client's warnings"
        )
        return command

    option = add("demo", "commands:demo").add_argument
    option("--seconds", type=_between(2, 3600), default=20, help="how long visitors come (default: 20)")
    option("--plot", type=Path, default=Path("bandit-demo.png"), help="default: bandit-demo.png")
    option("--in-process", action="store_true", help="do without Kafka")
    option("--keep-running", action="store_true", help="go on until Ctrl-C, for the status page")
    option = add("visit", "commands:visit", "config").add_argument
    option("--rate", type=_between(1, 5000), default=100, help="visitors a second (default: 100)")
    option = add("kafka", "commands:kafka").add_argument
    option("--port", type=_between(0, 65535), default=9092, help="default: 9092; 0 picks a free one")
    option("--data", type=Path, help="keep the topics in this folder (default: delete them on exit)")
    _describe_init(add("init", "init:run_init"))
    add("run", "commands:run", "config")
    add("check", "check:run_check", "config")
    option = add("status", "status:run_status", "config", json=True).add_argument
    option("experiment", nargs="?", metavar="EXPERIMENT", help="a name, or a pattern such as 'article-8*'")
    option("--all", action="store_true", help="also the archived experiments, with their results")
    option = add("letters", "letters:run_letters", "config").add_argument
    option("--resend", type=Path, metavar="FILE", help="write these letters' records to their topics again")
    _describe_control(add("control", "control:run_control", "config"))
    _describe_record(add("record", "recordings:run_record", "config", "recording"))
    option = add("play", "recordings:run_play", "config", "recording").add_argument
    option("--append", action="store_true", help="write even if the topics hold data")
    option("--speed", type=_positive, help="1 keeps the recorded pace (default: as fast as it can)")
    _describe_replay(add("replay", "recordings:run_replay", "config", json=True))
    _describe_evaluate(add("evaluate", "evaluate:run_evaluate", "config", "recording", json=True))
    _describe_simulate(add("simulate", "simulate:run_simulation", json=True))
    add("serve", "commands:serve", "config")
    option = add("import", "recordings:run_import").add_argument
    option(
        "log_format",
        choices=["obd", "dsjson"],
        help="the Open Bandit Dataset, or Vowpal Wabbit's and Personalizer's",
    )
    option("file", type=Path, metavar="FILE")
    option("recording", type=Path, metavar="RECORDING", help="the folder to create")
    return parser
