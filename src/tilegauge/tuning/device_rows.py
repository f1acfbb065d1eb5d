"""What a kernel's row gains on a target other than the CPU."""

from tilegauge.compiler.build import Binary, Failure
from tilegauge.compiler.gpu_code import assembled
from tilegauge.frontends.scenario import Scenario
from tilegauge.records.result import FAILED
from tilegauge.records.schema import DeviceFields, Outcome
from tilegauge.runtime import hostlock
from tilegauge.tuning.session import Session


def device_fields(session: Session, scenario: Scenario, binary: Binary | Failure | None, row: Outcome) -> DeviceFields:
    fields: DeviceFields = {}
    if "simulated" in session.machine:
        fields["simulated"] = session.machine["simulated"]
    if isinstance(binary, Binary):
        fields |= resource_fields(binary)
        if binary.launches > 1:
            fields["launches"] = binary.launches
    if row["status"] in FAILED and (note := session.target.failure_note(scenario.program)):
        fields["note"] = note
    return fields


def resource_fields(binary: Binary) -> DeviceFields:
    """Returns the most that any of the binary's GPU kernels takes."""
    if not binary.kernels:
        return {}
    with hostlock.busy():
        kernels, reason = assembled(binary)
    fields: DeviceFields = {}
    for name in ("registers", "spill_bytes", "shared_bytes", "matrix_instructions"):
        counts = [getattr(kernel, name) for kernel in kernels]
        fields[name] = max((count for count in counts if count is not None), default=None)
    # The threads are those of the contraction, not of a copy beside it.
    main = max(kernels, key=lambda k: (k.matrix_instructions, k.shared_bytes, "matmul" in k.name or "conv" in k.name))
    fields["workgroup_threads"] = main.workgroup_threads
    if reason:
        fields["note"] = f"Registers and spills are unknown: {reason}."
    return fields
