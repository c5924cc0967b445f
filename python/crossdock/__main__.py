import argparse

from crossdock import _status
from crossdock.bench import command as bench
from crossdock.doctor import command as doctor


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m crossdock")
    commands = parser.add_subparsers(required=True)
    for name, command in {"bench": bench, "doctor": doctor, "status": _status}.items():
        command.configure(commands.add_parser(name, help=command.__doc__, description=command.__doc__))
    arguments = parser.parse_args()
    arguments.run(arguments)


if __name__ == "__main__":
    main()
