"""What a kernel's row gains on a target other than the CPU."""

from __future__ import annotations

from tilegauge.compiler.build import Binary, Failure
from tilegauge.compiler.gpu_code import assembled
from tilegauge.frontends.scenario import Scenario
from tilegauge.measure.verifier import Verdict, Verifier
from tilegauge.records.result import FAILED, Row
from tilegauge.runtime import hostlock
from tilegauge.tuning.session import Session


def device_fields(
    session: Session, scenario: Scenario, verifier: Verifier, binary: Binary | Failure | None, row: Row
) -> Row:
    fields: Row = {}
    if "simulated" in session.machine:
        fields["simulated"] = session.machine["simulated"]
    if isinstance(binary, Binary):
        fields |= resource_fields(binary)
        if binary.launches > 1:
            fields["launches"] = binary.launches
        if session.kind.has_timestamps and row["median_ns"]:
            fields |= _device_time(verifier, binary, row["median_ns"])
    if row["status"] in FAILED and (note := session.kind.failure_note(session.target, scenario.program)):
        fields["note"] = note
    return fields


def resource_fields(binary: Binary) -> Row:
    """The most that any of its kernels takes."""
    if not binary.kernels:
        return {}
    with hostlock.busy():
        kernels, reason = assembled(binary)
    names = ("workgroup_threads", "registers", "spill_bytes", "shared_bytes", "matrix_instructions")
    fields: Row = {
        name: max((v for k in kernels if (v := getattr(k, name)) is not None), default=None) for name in names
    }
    # The threads are those of the product, not of a copy beside it.
    product = max(
        kernels, key=lambda k: (k.matrix_instructions, k.shared_bytes, "matmul" in k.name or "conv" in k.name)
    )
    fields["workgroup_threads"] = product.workgroup_threads
    return fields | ({"note": f"Registers and spills are unknown: {reason}."} if reason else {})


def _device_time(verifier: Verifier, binary: Binary, median_ns: float) -> Row:
    """From the device's timestamps, in a run of its own whose first call is left out."""
    dispatches = verifier.profile(Verdict("ok", binary=binary, call_ns=round(median_ns * binary.launches)))
    return (
        {"device_ns": round(sum(dispatch.total_ns for dispatch in dispatches) / binary.launches)} if dispatches else {}
    )
