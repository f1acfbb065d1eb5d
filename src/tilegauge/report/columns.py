"""The columns of every table: which key each shows, under what title, and in what form."""

from dataclasses import replace

from tilegauge.core.tables import Column
from tilegauge.core.units import few, format_bytes, format_change_ns, format_ns, format_rate, format_ratio
from tilegauge.records.result import FAILED

_TONES = {
    **dict.fromkeys(("ok", "faster", "smaller", "mended"), "good"),
    **dict.fromkeys(("unverified", "cannot tell", "vanished"), "unsure"),
    **dict.fromkeys((*FAILED, "slower", "larger", "stopped verifying"), "bad"),
}
_NAME = Column("name", "name", numeric=False)
_PROBLEM = Column("problem", "name", numeric=False)
_KERNEL = Column("kernel", "name", numeric=False)
_NODES = Column("from", "nodes", lambda names: few(names, 1), numeric=False, if_narrow="fold")
_CONFIG = Column("config", "config", numeric=False, if_narrow="fold")
_VERDICT = Column("verdict", "status", numeric=False, tones=_TONES)
_REASON = Column("reason", "reason", numeric=False, if_narrow="fold")
_SHARE = Column("share", "share", "{:.1%}".format, adds_up=True)
_CALLS = Column("calls", "calls")
_TRIED = Column("tried", "candidates", if_narrow="drop")
_MEDIAN = Column("median", "median_ns", format_ns)
_GFLOPS = Column("GFLOP/s", "gflops", format_rate)
_SPEEDUP = Column("speed-up", "speedup", "{:.2f}x".format)
_RATIO = Column("B/A", "ratio", lambda ratio: f"{format_ratio(ratio)}x")
_EACH = Column("each", "median_ns", format_ns)
_PEER = [Column("of peer", "peer_percent", "{:.0f}%".format), Column("peer", "peer", numeric=False, if_narrow="fold")]

ANY_KIND = [_NAME, _VERDICT, _MEDIAN, _SPEEDUP, _REASON]
_SPREAD = Column("spread", "spread", "±{:.0%}".format, if_narrow="drop")
_GBPS = Column("GB/s", "gbps", format_rate, if_narrow="drop")
_CALL = Column("a call adds", "call_ns", format_ns)
_DEFAULT = Column("default", "default_median_ns", format_ns)
_BUILD = [
    Column("compile", "compile_ns", format_ns, if_narrow="drop first"),
    Column("module", "module_bytes", format_bytes, if_narrow="drop first"),
    Column("dispatches", "dispatch_count", "{:,}".format, if_narrow="drop first"),
]
BENCH = [
    *(_PROBLEM, _CONFIG, _VERDICT, _MEDIAN, _SPREAD, _GFLOPS, _GBPS, _DEFAULT, _SPEEDUP, *_PEER),
    _CALL,
    Column("threads", "workgroup_threads"),
    Column("registers", "registers"),
    Column("spills", "spill_bytes", format_bytes),
    Column("shared", "shared_bytes", format_bytes),
    Column("mma", "matrix_instructions"),
    *_BUILD,
]
_TUNED_TIMES = [_DEFAULT, Column("tuned", "median_ns", format_ns)]
_RANGE = Column("95% range", "range", order="speedup_low")
_OVER_STOCK = Column("over stock flags", "stock_speedup", "{:.2f}x".format)
TUNE = [_PROBLEM, _VERDICT, *_TUNED_TIMES, _SPEEDUP, _RANGE, _OVER_STOCK, _GFLOPS, _CALL, *_PEER, _TRIED, _CONFIG]
TUNE += _BUILD
TRIALS = [Column("number", "number"), _CONFIG, _VERDICT, Column("rated", "rated_ns", format_ns), _REASON]
_TILES = Column("tiles", "config", numeric=False, if_narrow="fold")
_BEFORE = Column("before", "default_median_ns", format_ns)
TUNED_DISPATCHES = [_SHARE, _CALLS, _BEFORE, _EACH, _GFLOPS, _TRIED, _KERNEL, _TILES, _NODES]
STAGES = [Column("stage", "stage", numeric=False), Column("seconds", "seconds", "{:.1f}".format), _SHARE]
_BYTES = Column("bytes", "bytes", format_bytes, if_narrow="drop")
_LOAD = [
    Column("threads", "threads_used", "{:.1f}".format, if_narrow="drop"),
    Column("on NPU", "npu_share", "{:.0%}".format),
]
_ROOF = Column("of roof", "roof", order="roof_percent")
PROFILED_DISPATCHES = [_SHARE, _CALLS, _EACH, *_LOAD, _GFLOPS, _BYTES, _ROOF, _KERNEL, _NODES]
_NODE_TIMES = [Column("IREE", "median_ns", format_ns), Column("peer", "peer_ns", format_ns)]
NODES = [
    *(Column("loss", "loss_ns", format_change_ns, adds_up=True), *_NODE_TIMES),
    *(Column("node", "name", numeric=False), Column("ops", "ops", numeric=False, if_narrow="fold")),
    Column("fused with", "fused", numeric=False, if_narrow="drop first"),
]
_TIMES = [Column(name, f"{name}_ns", format_ns) for name in ("total", "median", "p90", "p99", "max")]
CAPTURE = [_KERNEL, _SHARE, Column("calls", "calls", "{:,}".format), *_TIMES]
COMPARE = [
    _NAME,
    Column("A", "base_median_ns", format_ns),
    Column("B", "median_ns", format_ns),
    _RATIO,
    Column("interval", "interval", order="ratio_low"),
    Column("verdict", "verdict", numeric=False, tones=_TONES),
    Column("gate", "gate", numeric=False, if_narrow="fold"),
]
_CASE = [Column("case", "name", numeric=False), Column("sizes", "sizes", numeric=False, if_narrow="fold")]
_OF_PEER = [Column("peer", "peer_median_ns", format_ns), Column("beside it", "beside_peer_ns", format_ns), _PEER[0]]
CASES = [*_CASE, _DEFAULT, _MEDIAN, _SPEEDUP, *_OF_PEER]
COMPARED_CASES = [*_CASE, *COMPARE[1:-1]]
DECODING = [
    Column("tokens in the cache", "cache_tokens"),
    Column("tokens/s", "tokens_per_s", format_rate),
    Column("peer's", "peer_tokens_per_s", format_rate),
    _GBPS,
    Column("of memory's", "bandwidth_percent", "{:.0f}%".format),
]
_CHANGE = Column("change", "change_ns", format_change_ns, adds_up=True)
_CALL_COUNTS = Column("calls", "call_counts", order="calls", if_narrow="drop")
_REPLACES = Column("in place of", "replaces", numeric=False, if_narrow="fold")
COMPARED_DISPATCHES = [
    *(_KERNEL, _CALL_COUNTS, Column("A", "base_total_ns", format_ns), Column("B", "total_ns", format_ns), _CHANGE),
    *(Column("of A's time", "part", "{:+.1%}".format, if_narrow="drop"), _REPLACES, _NODES),
]
CHANGED_DISPATCHES = [
    *(_KERNEL, _CALL_COUNTS, Column("before", "base_total_ns", format_ns), Column("after", "total_ns", format_ns)),
    *(_CHANGE, _REPLACES),
]
_PEAKS = [Column("A", "before", format_bytes), Column("B", "after", format_bytes)]
COMPARED_MEMORY = [Column("peak memory", "name", numeric=False), *_PEAKS, _RATIO]
COMPARED_BUILDS = [
    _NAME,
    *(
        replace(column, title=f"{column.title} {side}", key=prefix + column.key, if_narrow="fold")
        for column in _BUILD
        for side, prefix in (("A", "base_"), ("B", ""))
    ),
]
REMEDIES = [
    *(Column("remedy", "description", numeric=False), _VERDICT, _SPEEDUP, _RANGE),
    Column("rounding", "rounding", numeric=False),
    *(Column("flags", "flags", numeric=False, if_narrow="fold"), _REASON),
]
CAUSES = [_KERNEL, Column("kind", "kind", numeric=False), Column("evidence", "message", numeric=False)]
