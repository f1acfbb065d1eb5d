"""This release of tilegauge."""

VERSION = "0.1.0"
