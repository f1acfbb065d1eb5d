"""Finds what is wrong with the user's program, and if it can a build of it that is right."""

import shlex
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from tilegauge.api.comparing.sides import Side
from tilegauge.api.model_file import CompiledModel, module_scenario
from tilegauge.api.reducing.trials import Builder, Candidate, Trials
from tilegauge.api.wrong_node import INPUTS_FILE, with_wrong_node
from tilegauge.compiler.build import Build, Failure, Poll
from tilegauge.compiler.exchange import require_read
from tilegauge.compiler.flag_files import with_absolute_paths
from tilegauge.compiler.install import Toolchain
from tilegauge.core.cases import Case
from tilegauge.core.errors import TilegaugeError
from tilegauge.core.files import read_whole, write_whole
from tilegauge.frontends.formats import IMPORTERS
from tilegauge.frontends.guarded import lowered, lowering_flags
from tilegauge.frontends.imported import Imported, import_file
from tilegauge.frontends.importer import FUNCTION
from tilegauge.frontends.mlir_file import Mlir
from tilegauge.frontends.problems import Problem
from tilegauge.frontends.scenario import Scenario
from tilegauge.frontends.signature import choose_function
from tilegauge.ir.editing.entry import public_functions, read_text
from tilegauge.ir.ops import UnreadableIr, parse
from tilegauge.measure.deviation import describe_mismatch
from tilegauge.measure.verifier import own_answers, plain_build
from tilegauge.records.schema import untimed
from tilegauge.runtime.backend import CannotRun, Runtime
from tilegauge.runtime.reproducer import Fault
from tilegauge.runtime.runner import Runner
from tilegauge.tuning.session import Session

# The build that has least in common with any other: no vectors beyond the architecture's own.
_GENERIC_CPU = (
    "--iree-hal-target-device=local",
    "--iree-hal-local-target-device-backends=llvm-cpu",
    "--iree-llvmcpu-target-cpu=generic",
)
_LARGEST_SIZES = (2, 4, 16, None)  # that a wrong ONNX node is tried with


@dataclass(frozen=True)
class Found:
    candidate: Candidate
    fault: Fault
    nodes: Sequence[str] | None  # all of an imported model's; None for a file whose ops are known by their lines


class FirstFault:
    """Sets up the trials for one program. `notes` say what could not be looked for, or how the fault was found."""

    def __init__(
        self, session: Session, sides: Sequence[Side], stack: ExitStack, scratch: Path, threshold: float, on_poll: Poll
    ) -> None:
        """`stack` closes the runners."""
        self._session, self._stack = session, stack
        self._side_a, self._side_b = a, b = sides
        self._has_two_sides = bool(a.flags or b.flags) or (a.iree, a.python) != (b.iree, b.python)
        self.trials = Trials(self._builder(self._side_b), scratch, threshold, on_poll)
        self.notes: list[str] = []

    def _builder(self, side: Side) -> Builder:
        session, settings = side.own_session(self._session), self._session.settings
        flags = session.target.flags
        side.require_flags(session.compiler.toolchain, flags)
        settings = replace(side.own_settings(settings), python=shlex.join(side.python) or None)
        runtime = Runtime.of(settings)
        runner = self._stack.enter_context(Runner(replace(runtime, tools=side.tools or runtime.tools)))
        return Builder(session, runner, settings, tuple(flag for flag in flags if flag not in settings.compile_flags))

    def find(self, problem: Problem, problem_a: Problem | None, ratio: float | None) -> Found | None:
        """`ratio` is B's time over A's, if that has been measured."""
        self.trials.a = self._builder(self._side_a) if self._has_two_sides or problem_a else None
        # Each side lowers a framework's ops by itself, if that may be where they differ.
        a, b = self._side_a, self._side_b
        candidate, imported = self._read(
            problem, a.iree != b.iree or lowering_flags(a.flags) != lowering_flags(b.flags)
        )
        if problem_a:
            candidate = replace(candidate, source_a=self._read(problem_a, a.iree != b.iree)[0].source)
        found = self._examine(problem, candidate, imported, ratio)
        if found and imported and imported.graph and found.fault.kind == "wrong" and not self.trials.a:
            if other := self._in_one_node(imported.problem) or self._wrong(imported.problem, is_unlowered=True):
                return other
            self.trials.a = None
        return found

    def _read(self, problem: Problem, is_unlowered: bool) -> tuple[Candidate, Imported | None]:
        settings, imported = self._session.settings, None
        if isinstance(problem, Mlir):
            imported = import_file(problem, settings, in_place=False)
            path, flags = imported.source, imported.flags
            if imported.graph and is_unlowered:
                unlowered = self.trials.scratch / "model.mlirbc"
                importer = IMPORTERS[problem.source.suffix.lower()]
                importer.write_mlir(problem.source, imported.shapes, unlowered, settings.timeout_s, imported.graph.pins)
                if self._older_releases_take(unlowered):
                    path = unlowered
            source, function = _text_of(path, problem)
            if path.suffix.lower() == ".mlirbc" or imported.graph:
                for toolchain in self._toolchains():
                    require_read(toolchain, source)
        else:
            program = problem.scenario().program
            source, function, flags = str(program.source), program.function, program.flags
        own_a, own_b = (
            tuple(map(with_absolute_paths, (*self._session.target.flags, *flags, *side.flags)))
            for side in (self._side_a, self._side_b)
        )
        return Candidate(source, function, own_b, own_a, own_weights=bool(imported)), imported

    def _toolchains(self) -> list[Toolchain]:
        return [builder.toolchain for builder in (self.trials.a, self.trials.b) if builder]

    def _older_releases_take(self, unlowered: Path) -> bool:
        """Our importers may write an op that an older release lacks, which is no fault of that release."""
        if not (older := [toolchain for toolchain in self._toolchains() if toolchain.is_older]):
            return True
        write_whole(text := unlowered.with_suffix(".mlir"), read_text(unlowered))
        return not any(isinstance(lowered(text, one, (), self._session.settings.timeout_s), Failure) for one in older)

    def _examine(
        self, problem: Problem, candidate: Candidate, imported: Imported | None, ratio: float | None = None
    ) -> Found | None:
        trials, nodes = self.trials, _nodes_of(imported)
        module_a, module = trials.compile(trials.job_a(candidate), trials.job_b(candidate))
        if trials.a and isinstance(module_a, Failure):
            self.notes.append(f"A does not compile: {module_a.reason}")
            trials.a = None
        if fault := trials.compile_fault(candidate):
            return Found(candidate, fault, nodes)
        assert isinstance(module, Path)
        if not (scenario := self._scenario(problem, imported, module)):
            return None
        trials.tolerance, trials.parameters = scenario.tolerance, scenario.parameters
        if scenario.facts.get("inputs") == "given":
            candidate = replace(candidate, own_inputs=frozenset(range(len(scenario.program.arguments))))
        for one, fault in self._call_faults(candidate, scenario, ratio):
            if fault:
                return Found(one, fault, nodes)
        return None

    def _scenario(self, problem: Problem, imported: Imported | None, module: Path) -> Scenario | None:
        """Returns None if this machine cannot run the module."""
        runner, target = self.trials.b.runner, self._session.target
        try:
            runner.describe()
        except TilegaugeError as error:
            self.notes.append(f"It compiles, and was not run: {error}")
            return None
        if imported:
            linalg = self._session.linalg(imported.source, imported.flags)
            compiled = CompiledModel(module, linalg=None if isinstance(linalg, Failure) else linalg)
            scenario, callee = module_scenario(imported, compiled, runner)
            try:
                runner.load(callee, [])
            except CannotRun as error:
                self.notes.append(f"It compiles for {target.name}, and was not run: {str(error).partition(' (')[0]}")
                return None
            except TilegaugeError:
                pass  # a crash as it loads is a fault, which its first call shows too
            return scenario
        assert not isinstance(problem, Mlir)
        return problem.scenario()

    def _call_faults(
        self, candidate: Candidate, scenario: Scenario, ratio: float | None
    ) -> Iterator[tuple[Candidate, Fault | None]]:
        """Yields each trial's candidate and fault. B is held to A, to the known answers, and then to other builds."""
        trials, cases = self.trials, scenario.cases()
        # Only a framework can tell what is right at the edges. The cases that are timed come first.
        plain = [replace(candidate, case=replace(case, expected=None)) for case in cases[::-1] if not case.edge]
        if trials.a:
            yield from ((one, trials.run_fault(one)) for one in ([] if ratio else plain))
            timed = replace(candidate, case=replace(scenario.timed(cases)[-1], expected=None))
            yield timed, trials.slowdown(timed)
            if ratio and timed.case:  # a longer alternation has shown it
                yield timed, Fault("slower", f"B takes {ratio:.3g} times as long as A", timed.case, ratio=ratio)
        trials.a = None
        answered = self._with_answers(scenario)
        for one in (replace(candidate, case=case) for case in answered):
            if fault := trials.run_fault(one):
                yield from self._against_a_right_build(one)
                yield one, fault
        for reference in () if answered[0].expected else self._references(candidate):
            for one in (replace(one, flags_a=reference) for one in plain):
                if fault := trials.run_fault(one):
                    self.notes.append("No answer is known, so B is held to A. Either may be the wrong one.")
                    yield one, fault

    def _with_answers(self, scenario: Scenario) -> list[Case]:
        """Returns the cases, with the framework's answers where they bring none."""
        answers = own_answers(scenario, self._session.settings, self.trials.b.runner.runtime)
        cases = answers.kept(scenario.cases())
        for known in list(answers.by_source.values())[:1]:
            cases = [
                replace(case, expected=case.expected or tuple(own)) for case, own in zip(cases, known, strict=False)
            ]
        return sorted(cases, key=lambda case: (bool(case.edge), case.only_checks))

    def _references(self, candidate: Candidate) -> Iterator[tuple[str, ...]]:
        """Makes each other build in turn side A, and yields its flags."""
        trials, b = self.trials, self.trials.b
        given = tuple(flag for flag in candidate.flags if flag not in b.target_flags)
        plain = plain_build(Build("", candidate.flags), replace(b.settings, compile_flags=given))
        if plain:
            trials.a = replace(b, runner=self._stack.enter_context(Runner(b.runner.runtime)))
            yield plain.flags
        if b.settings.target != "torq":
            settings = replace(b.settings, target="cpu")
            runner = self._stack.enter_context(Runner(Runtime.of(settings)))
            trials.a = Builder(b.session, runner, settings, _GENERIC_CPU)
            yield (*_GENERIC_CPU, *(flag for flag in given if flag.startswith(("--iree-input-", "--iree-torch-"))))
        trials.a = None

    def _against_a_right_build(self, candidate: Candidate) -> Iterator[tuple[Candidate, Fault | None]]:
        """A build that gives the known answer can also give the answer of any part of the program."""
        assert candidate.case
        expected = candidate.case.expected
        for flags in self._references(candidate):
            own = replace(candidate, flags_a=flags, case=replace(candidate.case, expected=None))
            outputs = self.trials.values(self.trials.job_a(own), own)
            if outputs and not (expected and describe_mismatch(outputs, expected[: len(outputs)])):
                yield own, self.trials.run_fault(own)

    def _in_one_node(self, problem: Mlir) -> Found | None:
        """Where every build is wrong, the framework finds the node. It stays unlowered if that shows the fault."""
        row = with_wrong_node(untimed("wrong"), problem, self._session.settings, self.trials.b.runner.runtime)
        if "reproducer" not in row:
            return None
        model = Path(row["reproducer"], f"node{problem.source.suffix.lower()}")
        node = Mlir(model, rtol=problem.rtol, atol=problem.atol)
        for is_unlowered in (True, False):
            if found := self._wrong(replace(node, cases=[model.with_name(INPUTS_FILE)]), is_unlowered):
                reference = self.trials.a
                others = (self._wrong(replace(node, path=path), is_unlowered) for path in self._variants(model))
                if not reference and (other := next(filter(None, others), None)):
                    return other
                self.trials.a = reference
                return found
        return None

    def _wrong(self, node: Mlir, is_unlowered: bool) -> Found | None:
        self.trials.a = None
        with suppress(TilegaugeError):  # the framework may not take other sizes
            found = self._examine(node, *self._read(node, is_unlowered))
            return found if found and found.fault.kind == "wrong" else None
        return None

    def _variants(self, model: Path) -> Iterator[Path]:
        """Yields a node's model to try on random inputs: where we can write that, first smaller and without weights."""
        if model.suffix == ".onnx":
            from tilegauge.frontends.onnx.reproducer import write_without_weights

            for size in _LARGEST_SIZES:
                if write_without_weights(model, size, path := self.trials.scratch / f"node_{size}.onnx"):
                    yield path
        yield model


def _nodes_of(imported: Imported | None) -> list[str] | None:
    if not imported:
        return []
    return list(imported.graph.nodes or ()) if imported.graph else None


def _text_of(path: Path, problem: Mlir) -> tuple[str, str]:
    """Returns a source and its function. Text that we cannot parse goes to the compiler as it is."""
    try:
        text = read_text(path)
    except UnreadableIr:
        if path.suffix.lower() == ".mlirbc":
            raise
        return read_whole(path).decode(errors="replace"), problem.function or FUNCTION
    names = public_functions(parse(text))
    return text, choose_function(names, problem.function) if names else FUNCTION
