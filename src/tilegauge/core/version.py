"""This release of tilegauge."""

VERSION = "0.2.0"
