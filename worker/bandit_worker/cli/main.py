"""Runs a command, and words its failure. Each command imports what it needs, so that `--help` is quick."""

import gc
import io
import os
import signal
import sys
from collections.abc import Sequence
from pkgutil import resolve_name
from typing import NoReturn

from bandit_worker.cli.arguments import make_parser
from bandit_worker.cli.logs import start_logging
from bandit_worker.core.errors import BanditError
from bandit_worker.core.installation import installation_remedy


def main(argv: Sequence[str] | None = None) -> NoReturn:
    arguments = vars(make_parser().parse_args(argv))
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # the matrices are small, and idle threads spin
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # names may be in any script
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that clean-up runs
    try:
        start_logging(arguments.pop("verbose"))
        # Libraries leave no garbage, yet the collector would traverse their objects again and again.
        gc.disable()
        function = resolve_name(f"{__package__}.{arguments.pop('function')}")
        gc.freeze()
        gc.enable()
        sys.exit(function(**arguments))
    except BanditError as error:
        sys.exit(f"error: {error}")
    except ModuleNotFoundError as error:
        sys.exit(f"error: {installation_remedy(error)}")
    except BrokenPipeError:
        os._exit(1)  # the reader has gone, so even the last flush would fail
    except OSError as error:
        sys.exit(f"error: {error.filename}: {error.strerror}." if error.filename else f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
