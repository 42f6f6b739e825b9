from __future__ import annotations

import argparse
import json
import os
import sys
from collections.abc import Sequence
from importlib import metadata

from spmd._cli import infer, propagate, rules, verify
from spmd._core import ShardingError, UnknownOpError

CHECK_FAILED, BAD_INPUT = 1, 2


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="spmd", description="How tensors lie on a device mesh, and the collectives that takes."
    )
    parser.add_argument("--version", action="version", version=f"spmd {metadata.version('spmd')}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, command in (
        ("infer", infer),
        ("rules", rules),
        ("propagate", propagate),
        ("verify", verify),
    ):
        sub = commands.add_parser(
            name,
            help=command.__doc__,
            description=command.__doc__,
            epilog=f"example:\n  {command.EXAMPLE}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        command.add_arguments(sub)
        sub.add_argument("--json", action="store_true", help="print JSON, and nothing else")
        sub.set_defaults(run=command.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = build_parser().parse_args(argv)
    try:
        data, text = args.run(args)
    except (ShardingError, UnknownOpError, TypeError, UnicodeError, ImportError) as error:
        print(f"spmd {args.command}: {error}", file=sys.stderr)
        return BAD_INPUT
    try:
        print(json.dumps(data, indent=2) if args.json else text, flush=True)
    except BrokenPipeError:  # The reader, such as `head`, has all it wants.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return CHECK_FAILED if isinstance(data, dict) and data.get("passed") is False else 0
