"""`python -m checkpointing build` builds the native recorder ahead of its first use."""

import argparse
import sys

from ._native import build


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m checkpointing", description=__doc__)
    parser.add_argument("command", choices=["build"])
    parser.parse_args()
    try:
        print(build.load().__file__)
    except build.BuildError as error:
        sys.exit(f"The native recorder could not be built: {error}")


if __name__ == "__main__":
    main()
