"""The flags that say where a result goes."""

import argparse
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from tilegauge.cli.parser import Add
from tilegauge.core.errors import TilegaugeError
from tilegauge.core.files import FORMATS, RESULT_FILE


def add_output_flag(add: Add, help: str = "also write a .json, .csv, .md or .html file") -> None:
    add("-o", "--output", type=Path, action="append", default=[], metavar="PATH", help=help)
    help = "labels the run; in CSV, a leading column"
    add("--tag", "--tags", dest="tags", action="append", default=[], metavar="NAME=VALUE", help=help)
    add("--append", action="store_true", help="add the rows to the .csv file, instead of replacing it")


def parse_tags(texts: Sequence[str]) -> dict[str, str]:
    """Reads `NAME=VALUE`, or dispatch_profiler's `NAME:VALUE,NAME:VALUE`. A comma that starts no pair is text."""
    tags = {}
    for text in texts:
        mark = found[0] if (found := re.search("[=:]", text)) else "="
        for pair in re.split(rf",(?=\w[\w .-]*{mark})", text):
            name, marked, value = pair.partition(mark)
            if not (marked and name.strip()):
                raise TilegaugeError(f"--tag: write NAME=VALUE, not {pair!r}")
            tags[name.strip()] = value
    return tags


@dataclass(frozen=True)
class Outputs:
    paths: Sequence[Path] = ()
    tags: Mapping[str, str] = field(default_factory=dict)
    append: bool = False

    @classmethod
    def of(cls, args: argparse.Namespace, sources: Sequence[str], paths: Sequence[Path] | None = None) -> Self:
        """Checks the files at once, so that no run is lost for want of a place. `paths` stand in for those of -o."""
        chosen = args.output if paths is None else paths
        outputs = cls(list({path.resolve(): path for path in chosen}.values()), parse_tags(args.tags), args.append)
        for path in outputs.paths:
            if path.suffix.lower() not in FORMATS:
                raise TilegaugeError(f"-o takes a file that ends in .json, .csv, .md or .html, not {path}")
            if path.suffix.lower() == ".html":
                from tilegauge.report.page import check_installed

                check_installed()
            check_writable(path, sources)
        if outputs.append:
            from tilegauge.report.csv_file import read_sheet

            if not (sheets := [path for path in outputs.paths if path.suffix.lower() == ".csv"]):
                raise TilegaugeError("--append adds rows to a CSV file; name one with -o FILE.csv")
            for path in sheets:
                read_sheet(path)
        return outputs


def check_writable(path: Path, sources: Sequence[str] = ()) -> None:
    """Finds out now, and not after an hour's work, that a file cannot be written."""
    if path.is_dir() or not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise TilegaugeError(f"cannot write {path}: it is a folder, or its folder is missing or read-only")
    inputs = [os.path.join(source, RESULT_FILE) if os.path.isdir(source) else source for source in sources]
    if path.exists() and any(os.path.exists(source) and path.samefile(source) for source in inputs):
        raise TilegaugeError(f"writing {path} would overwrite what is being measured")
