"""tilegauge cache"""

import json

from tilegauge.cli.flags import add_cache_flag
from tilegauge.cli.parser import Parser
from tilegauge.compiler.cache import LIMIT_VARIABLE, clear, limit_bytes, sizes_by_part
from tilegauge.core.settings import Settings
from tilegauge.core.units import format_bytes, printable


def main(argv: list[str]) -> int:
    parser = Parser("cache", "[show | clear]", "Says what the cache holds, or empties it.")
    parser.epilog = f"${LIMIT_VARIABLE}, such as 500M, sets its limit."
    parser.add("action", nargs="?", choices=("show", "clear"), default="show")
    parser.add("--trials", action="store_true", help="also clear the trials, from which searches carry on")
    parser.add("--format", choices=("text", "json"), default="text", help="of standard output")
    add_cache_flag(parser.add)
    args = parser.parse(argv)
    root = Settings(cache_dir=args.cache_dir).cache
    freed = clear(root, args.trials) if args.action == "clear" and root.exists() else 0
    parts = {name: {"entries": len(sizes), "size_bytes": sum(sizes)} for name, sizes in sizes_by_part(root).items()}
    total, limit = sum(part["size_bytes"] for name, part in parts.items() if name != "trials"), limit_bytes()
    if args.format == "json":
        facts = {"path": str(root), "size_bytes": total, "limit_bytes": limit, "parts": parts, "freed_bytes": freed}
        print(json.dumps(facts))
        return 0
    if args.action == "clear":
        print(f"Freed {format_bytes(freed)}.")
    print(printable(f"{root}: {format_bytes(total)} of at most {format_bytes(limit)}"))
    for name, part in parts.items():
        count = f"{part['entries']:,} {'entry' if part['entries'] == 1 else 'entries'}"
        if name == "trials":
            count = "beside that, and never trimmed"
        print(f"  {name:<12}{format_bytes(part['size_bytes']):>10}  {count}")
    return 0
