"""Delivers a model's folder without measuring anything, for this machine or for another."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Unpack

from tilegauge.api.check import problem_for, rules_row
from tilegauge.api.options import BuildOptions, Listener, Progress, refuse_unknown
from tilegauge.compiler.build import Binary, Build, Failure
from tilegauge.compiler.recipe import FLAGS_FILE, rebuild_of
from tilegauge.core.errors import TilegaugeError
from tilegauge.core.settings import DRIVERS, TARGETS, Settings, from_options
from tilegauge.frontends.delivered import one_delivery, read_manifest
from tilegauge.frontends.formats import refuse_other_model, require_source
from tilegauge.frontends.mlir_file import Mlir
from tilegauge.frontends.scenario import Scenario
from tilegauge.measure.rows import problem_fields, unprepared_row
from tilegauge.records.result import Result
from tilegauge.records.schema import TuneRow, untimed
from tilegauge.targets.plans import if_in_force
from tilegauge.tuning.manifest import add_manifest, cpu_features
from tilegauge.tuning.session import Session, open_session
from tilegauge.tuning.tuned_folder import TunedFolder


def build(
    source: str | os.PathLike[str],
    model: str | os.PathLike[str] | None = None,
    *,
    output: str | os.PathLike[str],
    on_progress: Listener | None = None,
    **options: Unpack[BuildOptions],
) -> Result[TuneRow]:
    """Writes a folder like that of `tune` under `output`, and gives its row. Nothing is run, and so nothing is checked.

    `source` is a model, which gets the first build that `tune` would try. Or it is a tuned folder, whose rules are
    applied to `model`, such as the same network with new weights, or else to its own source. For another `arch` or
    `target` than the folder's, the tiles are derived anew. The other options are as for `tune`.
    """
    refuse_unknown("build", options, BuildOptions)
    refuse_other_model(Path(source))
    settings, tuned = Settings.for_models(options), one_delivery(Path(source)) if os.path.isdir(source) else None
    if model and not tuned:
        raise TilegaugeError(f"{os.fspath(source)} is no tuned folder; give one model, or a folder and then a model")
    if file := model or (None if tuned else source):
        require_source(Path(file))
    if tuned:
        problem, settings = (
            problem_for(tuned, Path(model) if model else None, options),
            like_folder(tuned, settings, options),
        )
    else:
        problem = from_options(Mlir, {**options, "path": source})
    folder = TunedFolder(Path(output), [problem.name])
    with open_session(settings, runs=False) as session:
        if on_progress:
            on_progress(Progress(problem.name, "compiling", 0, 1))
        scenario = session.scenario(problem)
        row: TuneRow
        if isinstance(scenario, Failure):
            row, files = {**unprepared_row(problem, scenario)}, None
        else:
            row, files = _built(session, scenario, problem.name, tuned if tuned and _suits(tuned, session) else None)
        return session.collect("tune", [folder.save(session.collect("tune", list[TuneRow]()), row, files, True)])


def like_folder(folder: Path, settings: Settings, options: BuildOptions) -> Settings:
    """Takes the folder's target and threads, where none are given."""
    if not (manifest := read_manifest(folder)):
        return settings
    target = options.get("target") or TARGETS[manifest.driver]
    arch = settings.arch or (manifest.arch if target != "cpu" and DRIVERS[target] == manifest.driver else None)
    threads = settings.threads if settings.threads_given else manifest.threads
    return replace(settings, target=target, arch=arch, threads=threads, threads_given=True)


def _suits(folder: Path, session: Session) -> bool:
    """Says whether the folder's rules were made for the session's CPU or GPU, with its flags and its threads."""
    settings, manifest = session.settings, read_manifest(folder)
    if settings.compile_flags or settings.precision != "f32":
        return False
    if not manifest:
        return not settings.arch and session.target.flags[0] in (folder / FLAGS_FILE).read_text()
    own = settings.driver, session.target.arch, cpu_features(session.target), settings.threads
    return (manifest.driver, manifest.arch, manifest.cpu_features, manifest.threads) == own


def _built(session: Session, scenario: Scenario, name: str, tuned: Path | None) -> tuple[TuneRow, Path | None]:
    """Builds with the rules of the `tuned` folder if they are all in force, and else with tiles derived anew."""

    def compiled(build: Build) -> Binary | Failure:
        return session.executor.compile([build], session.settings.timeout_s)[build]

    row: TuneRow = {**problem_fields(name, scenario), **untimed("compiled")}
    del row["checked_against"]
    binary = compiled(rebuild_of(tuned, Path(scenario.program.source))) if tuned else None
    if tuned and binary and (rules := rules_row(tuned, name, binary))["status"] != "compiled":
        row["note"], binary = f"The rules of {tuned} were not used: {rules['reason'].partition(';')[0]}.", None
    row["config"] = "the folder's own"
    if not binary:
        space = session.space(scenario)
        config = [*space.seeds(), *space.stock()][0]
        untimed_build = replace(space.build(config).for_delivery(), times_dispatches=False)
        binary = if_in_force(space, config, compiled(untimed_build))
        row.update({"config": str(config), "knobs": config.knobs()})
    if isinstance(binary, Failure):
        return row | {"status": binary.status, "reason": binary.reason}, None
    add_manifest(session, scenario, binary)
    return row, binary.folder
