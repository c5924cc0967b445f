"""Shows where each rank is, in every job of yours that has a process on this host."""

import argparse
import sys

from crossdock import _native
from crossdock._group import checked_recent


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--recent", type=int, default=0, metavar="N", help="list each rank's last N operations"
    )
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    try:
        views = _native.view_jobs_here(checked_recent(arguments.recent))
    except ValueError as error:
        sys.exit(str(error))
    if not views:
        sys.exit("No process of yours with a crossdock group answers on this host, or in this container.")
    for number, view in enumerate(views, 1):
        print(f"job {number}:\n{view}")
