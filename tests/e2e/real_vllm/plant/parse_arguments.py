"""Run by vLLM's Python: prints what its real parser makes of each argument list on stdin."""

import json
import sys
from dataclasses import is_dataclass

from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.utils.argparse_utils import FlexibleArgumentParser


def plain(value):
    return vars(value) if is_dataclass(value) else str(value)


parser = FlexibleArgumentParser()
serve = ServeSubcommand().subparser_init(parser.add_subparsers())
report = {
    "flags": [action.option_strings for action in serve._actions],
    "parsed": [vars(parser.parse_args(arguments)) for arguments in json.load(sys.stdin)],
}
with open(sys.argv[1], "w") as out:  # noqa: PTH123
    json.dump(report, out, default=plain)
