"""The next step that a profile's evidence gives, if it gives one."""

from collections.abc import Iterator

from tilegauge.core.units import few, format_ns
from tilegauge.measure.stats import Estimate
from tilegauge.records.schema import DispatchRow, ProfileRow, time_ns

THREADS_MATTER_NS = 1_000_000
_ONE_CORE_PERCENT = 115
_WORTH_TUNING_SHARE = 0.04  # of the model's time, that a kernel would save at a reachable speed
_HOT_SHARE = 0.1
_REACHABLE_PERCENT = 80  # of the roof
_CLEAR_GAIN = 1.1
_CALL_COST_NS = 200_000  # more time than this outside the kernels is not just the cost of a call


def _has_few_workgroups(kernel: DispatchRow) -> bool:
    return any(cause["kind"] == "few_workgroups" for cause in kernel.get("causes", ()))


def next_steps(row: ProfileRow, threads: int, generic_cpu: bool, threaded: Estimate | None) -> Iterator[str]:
    """`threaded` is how many times as fast the model ran on local-task, if that was tried."""
    kernels, median_ns, cpu_percent = row.get("kernels", []), time_ns(row), row.get("cpu_percent")
    if generic_cpu:
        hint = "Compile it with --iree-llvmcpu-target-cpu=host, which often makes it several times faster."
        yield f"The module has no AVX code, so it was built for a generic CPU. {hint}"
    if threaded and threaded.low > _CLEAR_GAIN:
        yield f"Use -d local-task: on {threads} threads it ran {threaded.value:.1f} times as fast."
    in_kernels_ns = min(median_ns, sum(kernel.get("total_ns", 0) for kernel in kernels))
    is_known = bool(kernels) and not row.get("crowded") and not row.get("dropped_records")
    is_mostly_between = is_known and median_ns - in_kernels_ns > max(2 * in_kernels_ns, _CALL_COST_NS)
    if is_mostly_between:
        calls = sum(kernel.get("calls", 1) for kernel in kernels)
        yield (
            f"Most of each call passes between its {calls:,.0f} dispatches. Look for a loop or a branch that reads a "
            "tensor, and so waits for it."
        )
    could_use_more = row["device"].startswith("local-task") and threads > 1 and median_ns > THREADS_MATTER_NS
    used_one_core = cpu_percent is not None and cpu_percent < _ONE_CORE_PERCENT
    is_explained = row.get("crowded") or is_mostly_between or any(map(_has_few_workgroups, kernels[:1]))
    if could_use_more and used_one_core and not is_explained:
        hint = "Check that this process may use more cores, and that the hot kernels have more than one workgroup."
        yield f"Only one thread ran ({cpu_percent:.0f}% CPU, with {threads} threads). {hint}"
    if row.get("dropped_records"):
        hint = "Profile a run with fewer dispatches."
        yield f"IREE dropped {row['dropped_records']:,} records, so calls and shares may be too low. {hint}"
    if on_host := [kernel["name"] for kernel in kernels if kernel.get("uses_host_cpu")]:
        yield f"These kernels fall back from the NPU to the CPU: {', '.join(on_host[:3])}. Check their types and ops."

    def saving(kernel: DispatchRow) -> float:
        """Returns a share of the call's time."""
        below_reach = 1 - kernel.get("roof_percent", 100) / _REACHABLE_PERCENT
        return kernel.get("share", 0) * in_kernels_ns / median_ns * below_reach

    def is_hot(kernel: DispatchRow) -> bool:
        return kernel.get("total_ns", 0) > _HOT_SHARE * median_ns

    worth = sorted((kernel for kernel in kernels if saving(kernel) > _WORTH_TUNING_SHARE), key=saving, reverse=True)[:3]
    if generic_cpu or median_ns <= THREADS_MATTER_NS / 5:
        return
    # The remedies that were tried on a kernel speak for it, and one near its roof needs no faster form.
    unsettled = (one for one in kernels if "remedies" not in one and one.get("roof_percent", 0) < _REACHABLE_PERCENT)
    if untaken := [kernel for kernel in unsettled if kernel.get("has_rewrite") is False and is_hot(kernel)]:
        named = (f"{kernel['name']} ({few(kernel.get('nodes', []))})" for kernel in untaken[:3])
        yield f"No faster form is known for {', '.join(named)}, so `tune` can only try other flags and tiles there."
    if worth:
        gain_ns = sum(map(saving, worth)) * median_ns
        yield (
            f"Worth tuning: {', '.join(kernel['name'] for kernel in worth)}. At {_REACHABLE_PERCENT}% of the roof "
            f"that would save about {format_ns(gain_ns)} a call. Run `tilegauge tune` on the model."
        )
