import argparse

from crossdock.bench import command


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m crossdock")
    commands = parser.add_subparsers(required=True)
    command.configure(commands.add_parser("bench", help=command.__doc__, description=command.__doc__))
    arguments = parser.parse_args()
    arguments.run(arguments)


if __name__ == "__main__":
    main()
