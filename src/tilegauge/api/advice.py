"""The next step that a profile's evidence gives, if it gives one."""

from collections.abc import Iterator

from tilegauge.core.units import format_ns
from tilegauge.records.schema import DispatchRow, ProfileRow

_THREADS_MATTER_NS = 1_000_000
_ONE_CORE_PERCENT = 115
_WORTH_TUNING_SHARE = 0.04  # of the model's time, that a kernel would save at a reachable speed
_REACHABLE_PERCENT = 80  # of the roof


def next_steps(row: ProfileRow, threads: int, generic_cpu: bool) -> Iterator[str]:
    kernels, median_ns, cpu_percent = row["kernels"], row["median_ns"] or 0, row["cpu_percent"] or 0
    if generic_cpu:
        hint = "Compile it with --iree-llvmcpu-target-cpu=host, which often makes it several times faster."
        yield f"The module has no AVX code, so it was built for a generic CPU. {hint}"
    could_use_more = row["device"].startswith("local") and threads > 1 and median_ns > _THREADS_MATTER_NS
    if could_use_more and cpu_percent < _ONE_CORE_PERCENT:
        hint = "Check that this process may use more cores, and that the hot kernels have more than one workgroup."
        if row["device"] == "local-sync":
            hint = "Use -d local-task."
        yield f"Only one thread ran ({cpu_percent:.0f}% CPU, with {threads} threads). {hint}"
    if row.get("dropped_records"):
        hint = "Profile a run with fewer dispatches."
        yield f"IREE dropped {row['dropped_records']:,} records, so calls and shares may be too low. {hint}"
    if on_host := [kernel["name"] for kernel in kernels if kernel.get("uses_host_cpu")]:
        yield f"These kernels fall back from the NPU to the CPU: {', '.join(on_host[:3])}. Check their types and ops."

    def saving(kernel: DispatchRow) -> float:
        return float(kernel["share"] * (1 - kernel.get("roof_percent", 100) / _REACHABLE_PERCENT))

    worth = sorted((kernel for kernel in kernels if saving(kernel) > _WORTH_TUNING_SHARE), key=saving, reverse=True)[:3]
    if worth and not generic_cpu and median_ns > _THREADS_MATTER_NS / 5:
        gain_ns = sum(map(saving, worth)) * median_ns
        yield (
            f"Worth tuning: {', '.join(kernel['name'] for kernel in worth)}. At {_REACHABLE_PERCENT}% of the roof "
            f"that would save about {format_ns(gain_ns)} a call. Run `tilegauge tune` on the model."
        )
