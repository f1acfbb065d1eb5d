"""`compare` on saved results and captures."""

import json
from pathlib import Path

import pytest

import tilegauge
from reports import made
from reports.made import failed, model, row, save

pytestmark = pytest.mark.fast


def verdicts(outcome):
    return {row["name"]: row["verdict"] for row in outcome.rows}


def test_every_row_gets_a_verdict_and_a_regression_fails_the_run(cli):
    names = ("slow", "quick", "level", "gone", "broken", "unchecked")
    save("a.json", [*map(row, names), failed("mended"), failed("hopeless")])
    later = [row("slow", 2e6), row("quick", 5e5), row("level", 1.01e6), row("new"), failed("broken"), row("mended")]
    save("b.json", [*later, failed("hopeless"), row("unchecked", 1.01e6, status="unverified")])
    outcome = cli("compare a.json b.json --format json -o c.md")
    assert outcome.status == 1
    assert verdicts(outcome) == {
        "slow": "slower",
        "quick": "faster",
        "level": "cannot tell",
        "unchecked": "cannot tell",
        "new": "appeared",
        "gone": "vanished",
        "broken": "stopped verifying",
        "mended": "mended",
        "hopeless": "not timed",
    }
    slow, summary = outcome.rows[0], json.loads(outcome.out)["summary"]
    assert 1.5 < slow["ratio_low"] < slow["ratio"] == pytest.approx(2, rel=0.02) and slow["ratio_high"] < 2.5
    assert summary["ratio_low"] < summary["ratio"] == pytest.approx(1.005, rel=0.01)
    assert [summary[key] for key in ("appeared", "vanished")] == [["new"], ["gone"]]
    assert summary["stopped_verifying"] == ["broken", "unchecked"]
    assert [row["name"] for row in tilegauge.compare("a.json", "b.json").regressions] == ["slow", "broken", "unchecked"]
    text = cli("compare a.json b.json").out
    assert all(part in text for part in ("Geometric mean", "Vanished: gone", "3 values are wrong", "Regression: "))
    assert Path("c.md").read_text().startswith("### Regression: broken stopped verifying; slow takes 2.0 times as long")


def test_a_lost_check_is_a_regression_and_lost_rows_are_counted(cli):
    save("a.json", [row(f"layer{number}") for number in range(24)])
    save("few.json", [row("layer0", 1.01e6), row("layer1", 1.01e6)])
    few = cli("compare a.json few.json --format json")
    summary = json.loads(few.out)["summary"]
    assert (few.status, summary["compared"], summary["verdicts"]) == (0, 2, {"cannot tell": 2, "vanished": 22})
    unchecked = cli("compare --format json a.json", save("b.json", [row("layer0", status="unverified")]))
    assert (unchecked.status, unchecked.rows[0]["regressed_in"]) == (1, ["check"])
    assert json.loads(unchecked.out)["summary"]["unchecked"] == ["layer0"]
    assert cli("compare b.json a.json").status == 0


def test_the_threshold_and_the_noise_decide_the_exit_status(cli):
    save("a.json", [row("x")])
    save("b.json", [row("x", 1.07e6)])
    assert [cli(f"compare a.json b.json {flags}").status for flags in ("", "--noise 1%")] == [0, 1]
    lenient = cli("compare a.json b.json --noise 1% --threshold 10% --format json")
    assert (lenient.status, verdicts(lenient)) == (0, {"x": "slower"})
    assert verdicts(cli("compare a.json a.json --format json")) == {"x": "same"}


@pytest.mark.parametrize(
    ("time", "before", "after", "verdict"),
    [
        (1.4, 1, 1, "slower"),
        (1.4, 1, 1.4, "cannot tell"),  # the whole machine was slower
        (1.01, 1.4, 1, "cannot tell"),  # the kernel may just not follow the machine
        (3.0, 1, 1.4, "slower"),
        (1.4, None, 1, "cannot tell"),
        (2.0, None, None, "slower"),
    ],
)
def test_the_reference_workload_tells_the_machine_from_the_code(time, before, after, verdict):
    result = tilegauge.compare(save("a.json", [row("x", 1e6, before)]), save("b.json", [row("x", time * 1e6, after)]))
    assert result.results[0]["verdict"] == verdict
    assert result.settings["noise_from"] == ("reference" if before else "assumed")


@pytest.mark.parametrize(
    ("before_us", "after_us", "more", "is_regression"),
    [
        (8, 60, {}, False),  # the caller was on another core than IREE's first worker
        (8, 60, {"pinned": True}, True),
        (8, 60, {"pinned": True, "crowded": True}, False),
        (8, 60, {"device_ns": 1}, True),
        (7, 17, {"pinned": True}, False),
        (8, 200, {}, True),
        (120, 240, {}, True),
    ],
)
def test_the_cost_of_a_call_is_no_regression(before_us, after_us, more, is_regression):
    a, b = (save(f"{us}.json", [row("x", 1e3 * us, **more)]) for us in (before_us, after_us))
    assert bool(tilegauge.compare(a, b).regressions) == is_regression


def test_an_unsteady_reference_widens_the_interval():
    unsteady = row("x", 1.4e6, reference_ns=[150_000, 250_000, 400_000] * 2)
    assert not tilegauge.compare(save("a.json", [row("x")]), save("b.json", [unsteady])).regressions


def test_real_runs_carry_the_reference_and_a_tuned_row_meets_its_problem(measured):
    for kind in ("bench", "tune", "profile"):
        assert all(min(row["reference_ns"]) > 0 for row in tilegauge.load(measured / f"{kind}.json").results)
    result = tilegauge.compare(measured / "bench.json", measured / "tuned")
    assert result.results[0]["ratio"] > 0 and [row["verdict"] for row in result.results[1:]] == ["vanished"] * 2


def test_configurations_match_their_own_kind():
    a = [row("x"), row("x", 2e6, config="plain"), row("x", 3e6, config="packed")]
    result = tilegauge.compare(save("a.json", a), save("b.json", [a[2], row("x", config="split_k"), a[0]]))
    found = [(row["config"], row["verdict"]) for row in result.results]
    assert found == [("packed", "same"), ("split_k", "appeared"), ("default", "same"), ("plain", "vanished")]


def test_other_circumstances_draw_warnings(cli):
    save("a.json", [row("x")])
    save("b.json", [row("x", flops=5)], threads=4, cpu="Other CPU", host="two", iree_compiler="3.15.0")
    outcome = cli("compare a.json b.json --format markdown")
    for topic in ("machine differs", "threads differ", "toolchain differs", "work differs"):
        assert topic in outcome.err and topic in outcome.out
    assert "3.15.0 in B" in outcome.err and "two" not in outcome.err and not cli("compare a.json a.json").err
    assert "no row in common" in cli("compare a.json", save("c.json", [row("y")])).err


def test_a_model_s_change_is_traced_to_its_kernel_though_the_rest_are_renumbered(cli):
    save("a.json", [model("old", {"main_dispatch_0_conv": 4e6, "main_dispatch_1_matmul": 2e6})], "profile")
    kernels = {"main_dispatch_2_matmul": 7e6, "main_dispatch_1_conv": 4e6, "main_dispatch_0_pack": 1e6}
    save("b.json", [model("new", kernels)], "profile")
    (compared,) = cli("compare a.json b.json --format json").rows
    changes = [(kernel["name"][16:], kernel["total_ns"] - kernel["base_total_ns"]) for kernel in compared["kernels"]]
    assert changes == [(name, pytest.approx(ns, abs=1e5)) for name, ns in (("matmul", 5e6), ("pack", 1e6), ("conv", 0))]
    assert "\n2_matmul changed most" in cli("compare a.json b.json").out


def test_tuned_models_compare_by_their_kernels():
    a, b = (save(f"{ns}.json", [made.tuned_model("net", ns)], "tune") for ns in (2e6, 5e6))
    (compared,) = tilegauge.compare(a, b).regressions
    top = compared["kernels"][0]
    assert top["name"].endswith("conv") and top["total_ns"] - top["base_total_ns"] == pytest.approx(9e6, rel=0.03)


@pytest.mark.parametrize(
    ("after", "verdict"),
    [
        ({"peak_rss_bytes": 101 << 20}, "same"),
        ({"peak_rss_bytes": 120 << 20}, "larger"),
        ({"peak_rss_bytes": 80 << 20}, "smaller"),
        ({"device_peak_bytes": 10 << 20}, "larger"),
        ({"device_peak_bytes": 10 << 20, "pool_peak_bytes": 4 << 20}, "cannot tell"),  # a late free does that
        ({"device_peak_bytes": 12 << 20, "pool_peak_bytes": 6 << 20}, "larger"),
    ],
)
def test_peak_memory_is_a_gate_too(cli, after, verdict):
    before = model("net", {"k": 1e6}, pool_peak_bytes=2 << 20)
    outcome = cli(
        "compare --format json", save("a.json", [before], "profile"), save("b.json", [before | after], "profile")
    )
    assert (outcome.status, outcome.rows[0]["memory_verdict"]) == (verdict == "larger", verdict)
    assert ("peak memory of net grew" in cli("compare a.json b.json").out) == (verdict == "larger")


def test_two_captures_compare_kernel_by_kernel(cli, shared):
    a, b, other = (
        shared / "captures" / f"{name}_all.ireeprof"
        for name in ("mlp_task_3.13", "mlp_task_3.14", "conv_softmax_sync_3.14")
    )
    rows = cli("compare --format json", a, b).rows
    medians = [
        dict(zip(k["key"], k["median_ns"], strict=True)) for k in (tilegauge.read_capture(p)["kernels"] for p in (a, b))
    ]
    assert {row["name"]: row["ratio"] for row in rows} == {
        name: pytest.approx(after / medians[0][name], rel=1e-3) for name, after in medians[1].items()
    }
    assert tilegauge.compare(tilegauge.read_capture(a), b).summary["memory"]["base_device_peak_bytes"] > 0
    assert set(verdicts(cli("compare --format json", a, other)).values()) == {"appeared", "vanished"}
    assert "B: the capture is incomplete" in cli("compare", a, shared / "captures" / "damaged_killed.ireeprof").err
    assert "two of one or of the other" in cli("compare", a, save("a.json", [row("x")])).err


def test_two_captures_give_a_call_s_total_whichever_kernels_match(shared):
    def capture(name):
        return shared / "captures" / f"{name}.ireeprof"

    twenty, forty = capture("mlp_task_3.14_all"), capture("conv_softmax_task_3.14_flushed")  # calls
    result = tilegauge.compare(twenty, forty)
    call, medians = result.summary["call"], [tilegauge.read_capture(p)["kernels"]["median_ns"] for p in (twenty, forty)]
    assert [call["base_total_ns"], call["total_ns"]] == pytest.approx([sum(own) for own in medians], rel=1e-3)
    assert call["ratio"] == pytest.approx(call["total_ns"] / call["base_total_ns"], rel=1e-3)
    assert call["verdict"] == "slower" and call in result.regressions
    for name, reason in (("damaged_killed", "lacks records"), ("noargs_task_3.14_four-functions", "several functions")):
        summary = tilegauge.compare(twenty, capture(name)).summary
        assert "call" not in summary and reason in summary["call_reason"]


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("a.json", "give two things"),
        ("a.json a.json a.json", "give two results"),
        ("a.json missing.json", "cannot read missing.json"),
        ("a.json m.vmfb", "two saved runs, or two models"),
        ("a.csv a.csv", "lacks the samples"),
        ("a.json a.json --threshold lots", "threshold must be a percentage"),
        ("a.json a.json --flags-b=-O3", "`flags-b` is for what is run in alternation"),
        ("a.json a.json --m 4", "--m is for an op"),
        ("a.json a.json -o a.json", "would overwrite"),
        ("m.vmfb --flags-b --iree-opt-data-tiling", "compiled already"),
        ("m.vmfb m.vmfb", "not a compiled IREE module"),
        ("matmul --m 4 --n 4 --k 4 --iree-b nowhere", "there is no nowhere"),
        ("matmul --m 4 --n 4 --k 4 --flags-b=--iree-hal-benchmark-dispatch-repeat-count=9", "checks every answer"),
    ],
)
def test_bad_usage_is_one_line(cli, line, complaint):
    before = Path(save("a.json", [row("x")])).read_text()
    Path("m.vmfb").write_text("no module")
    outcome = cli(f"compare {line}")
    assert (outcome.status, outcome.err.count("\n")) == (2, 1) and complaint in outcome.err
    assert Path("a.json").read_text() == before
