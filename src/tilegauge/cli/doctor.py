"""tilegauge doctor"""

import json
from dataclasses import asdict

from tilegauge.cli.flags import add_toolchain_flags
from tilegauge.cli.main import EXIT_USAGE
from tilegauge.cli.parser import Parser
from tilegauge.core.settings import Settings
from tilegauge.core.terminal import width, wrapped

_ESSENTIAL = ("cache", "cpu: run")


def main(argv: list[str]) -> int:
    parser = Parser("doctor", "", "Says what works here, and how to mend the rest. Exits 2 if not even the CPU does.")
    parser.epilog = None
    add_toolchain_flags(parser.add)
    parser.add("--python", metavar="COMMAND", help="the interpreter of Torq's environment")
    parser.add("--format", choices=("text", "json"), default="text", help="of standard output")
    args = parser.parse_own(argv)
    settings = Settings(python=args.python, iree=args.iree, iree_bin_dir=args.iree_bin_dir, cache_dir=args.cache_dir)

    from tilegauge.api.doctor import examine

    checks = []
    for check in examine(settings):
        checks.append(check)
        if args.format == "text":
            print(wrapped(check.detail, width(), f"{check.name:<17}{'ok' if check.ok else 'NO':<4}"), flush=True)
            if check.cure and all(check.cure != earlier.cure for earlier in checks[-2:-1]):
                print(wrapped(f"to mend it: {check.cure}", width(), " " * 21))
    if args.format == "json":
        print(json.dumps({"checks": list(map(asdict, checks))}, indent=2))
    return 0 if all(check.ok for check in checks if check.name in _ESSENTIAL) else EXIT_USAGE
