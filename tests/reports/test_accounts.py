"""What the account of a result says, in the terminal, in Markdown and on the page alike."""

import html
import re
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

import tilegauge
from reports import made
from reports.made import comparison, row, save, slower, tuned_with_rewrites
from tilegauge.report.by_kind import account_of

pytestmark = pytest.mark.fast

FORMATS = Path(__file__).parents[1] / "formats"
UNTIMED = {
    "config": "rewritten (1 packed) #1",
    "status": "timed_out",
    "reason": "it did not return in 2 s",
    "rated_ns": None,
}


def words_of(markup):
    markup = re.sub(r"<(script|style|head)\b.*?</\1>|</?code[^>]*>", "", markup, flags=re.S)
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", markup)).replace("\u2060", "").split())


@pytest.fixture(params=["text", "markdown", "page", "notebook"])
def read(request, cli):
    """Gives the words that a reader of a saved result sees, in one of the formats."""

    def words(path):
        if request.param == "text":
            return " ".join(cli("report", path).out.replace("`", "").split())
        if request.param == "markdown":
            return words_of(MarkdownIt().enable("table").render(cli("report --format markdown", path).out))
        if request.param == "notebook":
            return words_of(tilegauge.load(path)._repr_html_())
        cli("report -o page.html", path)
        page = Path("page.html").read_text()
        return words_of(page[page.index("<h1>") : page.index("</main>")])

    return words


def tune(*rows):
    return save("tune.json", list(rows), "tune")


def account(path):
    return account_of(tilegauge.load(path))


def test_a_tune_gives_the_verdict_the_reference_and_the_error_then_the_speed_then_what_is_missing(read):
    text = read(tune(tuned_with_rewrites()))
    order = ["4.00 times as fast", "ok. The outputs agree with onnxruntime (off by 3e-06; 0.0002 allowed)"]
    order += ["takes 5.00 ms, and IREE's default 20.0 ms: 4.00x", "No stock flags but IREE's default were timed"]
    places = [text.index(words) for words in order]
    assert places == sorted(places) and places[-1] < text.index("Winners") and "`" not in text


def test_a_gain_with_unverified_answers_is_no_good_news(read):
    path = tune(tuned_with_rewrites(status="unverified", reason="the output is 0 throughout"))
    assert read(path).startswith("Tuned, stack runs 4.00 times as fast; its answers are unverified")
    assert "unverified: the output is 0 throughout" in read(path) and account(path).tone == "unsure"


def test_a_gain_whose_range_holds_no_gain_is_no_good_news(read):
    path = tune(tuned_with_rewrites(speedup=1.15, speedup_low=0.98, speedup_high=1.5, default_median_ns=5.75e6))
    assert "1.15 times as fast, which may be noise" in read(path) and account(path).tone == "unsure"


def test_a_builds_note_follows_its_headline(read):
    text = read(tune(row("net", median_ns=None, samples_ns=[], note="The rules of out were not used.")))
    assert text.index("The rules of out") < text.index("Answers") and "Speed" not in text


def test_a_small_ratio_keeps_the_digits_that_fit_its_times(read):
    text = read(comparison("c.json", [slower("net", 500e6, 2e6, verdict="faster", regression=False)]))
    assert "0.0040x" in text and "0.00x" not in text and "0.00-" not in text


@pytest.mark.parametrize(("call_ns", "is_worth_it"), [(7000, False), (100, True)])
def test_tuning_is_not_advised_for_a_call_that_is_all_overhead(read, call_ns, is_worth_it):
    text = read(save("p.json", [made.model("tiny", {"matmul": 70}, median_ns=call_ns)], "profile"))
    assert ("try tilegauge tune" in text) == is_worth_it != ("tuning can gain little" in text)


def test_a_wrong_row_names_its_reference_and_its_error(read):
    wrong = made.failed("x") | {"checked_against": "reference", "error": 1.2, "error_bound": 0.01, "error_kind": "norm"}
    text = read(save("a.json", [wrong, row("y")]))
    assert "1 of 2 wrong (x): 3 values are wrong. Compared with the reference (off by 120% in the norm" in text


@pytest.mark.parametrize(("config", "is_made"), [("default", False), ("data_tiling", True)])
def test_stock_flags_are_compared_with_only_if_some_were_timed(read, config, is_made):
    path = tune(tuned_with_rewrites(stock_config=config, stock_median_ns=15e6, stock_speedup=3.0))
    assert ("3.00x" in read(path)) == is_made
    (chart, *_) = account(path).charts()
    assert len(chart.lanes[0].marks) == 2 + is_made


def test_stock_flags_that_lost_to_the_default_are_told_from_those_never_tried(read):
    lost = tuned_with_rewrites(stock_config="default", stock_median_ns=20e6, stock_speedup=4.0)
    lost["trials"].append({"config": "data_tiling", "status": "ok", "reason": "", "rated_ns": 30e6})
    text = read(tune(lost))
    assert "The best stock flags tried are IREE's default" in text and "No stock flags" not in text


def test_a_tune_that_left_the_stock_flags_untried_says_what_budget_would_try_them(read):
    text = read(tune(tuned_with_rewrites(stopped="--budget 90s would try them.")))
    assert text.index("No stock flags but") < text.index("--budget 90s would try them.") < text.index("Winners")


def test_a_tune_that_timed_only_the_default_says_why_and_what_to_do(read):
    trials = [{"config": "default", "status": "ok", "reason": "", "rated_ns": 5e6}, UNTIMED]
    step = "The budget ended before most tiles were tried; --budget 90s would try them."
    alone = {"config": "default", "default_median_ns": 5e6, "speedup": 1.0, "rewrites": [], "kernels": []}
    text = read(tune(tuned_with_rewrites(**alone, trials=trials, stopped=step)))
    assert text.startswith("stack could not be made faster, since only IREE's default was timed")
    assert text.index("it did not return in 2 s") < text.index(step) < text.index("Winners")
    assert "clearly faster" not in text and "1.00x" not in text


@pytest.mark.parametrize(("default_ns", "fits"), [(44.7e6, True), (47.8e6, False)])
def test_a_time_stands_beside_a_ratio_only_if_it_gives_that_ratio(read, default_ns, fits):
    text = read(tune(tuned_with_rewrites(median_ns=15.8e6, default_median_ns=default_ns, speedup=2.83)))
    assert "2.83x" in text and "15.8 ms" in text
    assert (f"{default_ns / 1e6} ms" in text) == fits != ("does not fit the ratio" in text)
    text = read(comparison("c.json", [slower("net", 15.8e6, default_ns, ratio=2.83)]))
    assert "2.8 times as long" in text and ("15.8 ms" in text) == fits


def test_the_peer_stands_beside_our_time_in_the_same_race(read):
    assert "ONNX Runtime takes 5.50 ms and IREE 22.0 ms: IREE has 25%" in read(
        save("p.json", [made.encoder()], "profile")
    )


def test_a_profile_opens_with_what_is_slowest_how_far_from_peer_and_roof_and_what_to_try(read):
    opening = read(save("p.json", [made.encoder()], "profile")).partition("Answers")[0]
    assert "slowest node is /encoder/layer.1/attention/self/key/MatMul (MatMul), at 2.50 ms" in opening
    assert "to ONNX Runtime's 200 us; the kernel that it shares with 17 others, 3_matmul_128x384x384," in opening
    assert "at 12% of the compute roof; try tilegauge tune" in opening


def test_a_profile_says_what_it_did_not_measure_and_why(read):
    profile = {key: value for key, value in made.encoder(crowded=True).items() if "peer" not in key and key != "roofs"}
    text = read(save("p.json", [profile], "profile"))
    assert "ONNX Runtime was not timed; --peer does that. No roofs: the host was too busy" in text


def test_a_rewritten_kernel_stands_beside_the_work_that_it_replaced(read):
    text = read(tune(tuned_with_rewrites()))
    assert "rewrite_0_packed_64x64x64 18.0 ms 3.90 ms -14.1 ms 0_matmul_64x64x64, 1_elementwise_4096" in text.replace(
        "| ", ""
    )
    assert "between kernels 500 us 100 us -400 us" in text


def test_a_stored_tune_shows_no_before_that_was_not_measured(read):
    path = tune(tuned_with_rewrites(kernel_changes=...))
    text = read(path)
    assert text.count("1.00 ms") == 1 and "No time before tuning is known for 2 of 2 kernels" in text
    assert not any("Kernels of" in chart.title for chart in account(path).charts() if chart)


@pytest.mark.parametrize(
    ("kept", "headline", "tone"), [(2, "Only 2 of 24 compared", "unsure"), (24, "No regr", "good")]
)
def test_a_comparison_counts_the_rows_that_it_compared(cli, read, kept, headline, tone):
    rows = [row(f"layer_{number}") for number in range(24)]
    cli("compare -o c.json", save("a.json", rows), save("b.json", rows[:kept]))
    assert read("c.json").startswith(headline) and f"{kept} of 24 compared" in account("c.json").headline
    assert account("c.json").tone == tone and ("Vanished: layer_2" in read("c.json")) == (kept < 24)


@pytest.mark.parametrize("gates", [{"regression": True, "regressed_in": ["check"]}, {"regression": False}])
def test_a_row_that_was_only_not_checked_has_not_stopped_verifying(read, gates):
    unchecked = slower("net", 1e6, 1e6, verdict="same", status="unverified", reason="no answers", **gates)
    path = comparison("c.json", [unchecked], stopped_verifying=["net"])
    assert "Checked in A, but not in B: net" in read(path) and "verifying" not in read(path)
    assert account(path).tone != "good" and ("no longer checked" in account(path).headline) == gates["regression"]


def test_a_stored_comparison_does_not_blame_a_kernel_that_was_renamed(read):
    kernels = [
        {"name": "main_dispatch_0_matmul_8x8", "base_calls": 0, "base_total_ns": 0, "calls": 1, "total_ns": 415e3},
        {"name": "main_dispatch_0_generic_8x8", "base_calls": 1, "base_total_ns": 414e3, "calls": 0, "total_ns": 0},
        {"name": "main_dispatch_1_softmax_8x8", "base_calls": 1, "base_total_ns": 20e3, "calls": 1, "total_ns": 51e3},
    ]
    text = read(comparison("c.json", [slower("net", 434e3, 466e3, kernels=kernels)]))
    assert "1_softmax_8x8 changed most: +31.0 us of +32.0 us a call" in text and "+415 us" not in text


def test_a_comparison_says_why_it_has_no_kernels_and_blames_the_time_between_them(read):
    assert "A's runtime records none" in read(
        comparison("a.json", [slower("net", 1, 2, kernels_reason="A's runtime records none")])
    )
    kernel = {"name": "k", "base_calls": 1, "base_total_ns": 1e5, "calls": 1, "total_ns": 2e5}
    stored = slower("net", 2e5, 1e6, kernels=[kernel])
    assert "make only 200 us of a call" in read(comparison("b.json", [stored]))
    text = read(comparison("c.json", [stored | {"base_between_ns": 1e5, "between_ns": 8e5}]))
    assert "The time between kernels changed most: +700 us of +800 us a call" in text and "make only" not in text


def test_two_captures_give_the_total_of_a_call(read):
    rows = [slower("old", 1e6, 1e6, verdict="same", regression=False), {"name": "new", "verdict": "appeared"}]
    call = {"base_total_ns": 1e6, "total_ns": 3e6, "ratio": 3.0, "ratio_low": 2.5, "ratio_high": 3.5}
    text = read(comparison("c.json", rows, "saved", call=call | {"verdict": "slower", "regression": True}))
    assert text.startswith("Regression: the kernels of a call take 3.0 times as long (1 of 2 compared)")
    assert "All the kernels of one call take 3.00 ms in B and 1.00 ms in A: 3.00x (2.50-3.50)" in text


def test_a_sweep_says_of_which_rows_its_share_of_the_peer_is(read):
    shares = [56.0] * 5 + [None] * 3
    rows = [row(f"p{n}", peer="numpy", peer_median_ns=56e4, peer_percent=share) for n, share in enumerate(shares)]
    text = read(save("a.json", rows))
    assert "5 of them typically at 56% of the peer's speed" in text and "5 of 8 problems (p0, p1, p2, p3, p4)" in text
    assert "numpy ran for p5, p6, p7, but the host was too busy" in text


@pytest.mark.parametrize("path", sorted(FORMATS.glob("*/*.json")), ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_every_format_has_every_sentence_of_a_stored_result(read, path):
    told, text = account(path), read(path)
    assert text.startswith(told.headline) and told.facts[0].label == "Answers"
    assert all(sentence.replace("`", "") in text for fact in told.facts for sentence in fact.sentences)


def test_a_profile_opens_with_the_cause_and_the_best_remedy_that_was_right(read):
    opening, _, rest = read(save("p.json", [made.explained()], "profile")).partition("Answers")
    assert "Each addition waits for the last. Try --reassociate: it makes 0_reduction_2000000 7.00x as fast" in opening
    assert "changes its rounding" in opening and "9.00x" not in opening
    shown = [
        "DoubleTiling",
        "vector_reduction: 8",
        "fast but wrong",
        "90.0% vaddss xmm0",
        "<b>",
        "in 300 ms to 8.79 KiB",
    ]
    assert [words for words in shown if words not in rest] == []


def test_the_causes_of_many_kernels_are_counted_at_the_top_and_listed_in_a_table(read):
    profile = made.model("net", {f"k{number}": 1e6 for number in range(8)})
    for kernel in profile["kernels"]:
        kernel["causes"] = [{"kind": "narrow_vectors", "message": f"The evidence of {kernel['name']}.", "share": 0.5}]
    path = save("p.json", [profile], "profile")
    top = read(path).partition("First causes: narrow vectors in 5")[0]
    assert "The evidence of k2." in top and "The evidence of k3." not in top and "5 more kernels" in top
    assert [line[-1].text for line in account(path).exhibits[0].lines][-1] == "The evidence of k7."


def test_causes_of_code_that_did_not_run_say_where_they_come_from(read):
    kernel = {"name": "k", "causes": made.explained()["kernels"][0]["causes"], "causes_from": "assembly"}
    profile = {"name": "net", "status": "compiled", "device": "local-task", "kernels": [kernel]}
    profile["causes_reason"] = "It is for another CPU."
    for kind in ("profile", "bench"):
        text = read(save("p.json", [profile], kind))
        assert "k (read from its assembly)" in text and "waits for the last" in text and "for another CPU" in text


def test_a_comparison_says_what_changed_in_a_kernel_and_in_the_build(read):
    kernel = {
        "name": "k",
        "base_total_ns": 1e6,
        "total_ns": 2e6,
        "changes": [{"what": "tiles", "a": "8x32", "b": "4x8"}],
    }
    builds = {"base_module_bytes": 1024, "module_bytes": 4096, "regressed_in": ["time", "module_bytes"]}
    wrong = {"name": "other", "status": "wrong", "verdict": "stopped verifying", "regression": True}
    wrong |= {"first_wrong_dispatch": "main_dispatch_3_softmax_8x8xf32"}
    text = read(comparison("c.json", [slower("net", 1e6, 2e6, kernels=[kernel], **builds), wrong]))
    assert "net takes 2.0 times as long; the module of net grew" in text and "1.00 KiB 4.00 KiB" in text
    assert "tiles: 8x32 → 4x8" in text and "first dispatch of other that differs is 3_softmax_8x8." in text


def test_a_tune_names_the_flags_that_earn_its_gain(read):
    text = read(tune(tuned_with_rewrites(needed_flags=["--reassociate"], needed_flags_speedup=3.9)))
    assert "The fewest flags that earn the gain: --reassociate, 3.90x without the others" in text


def test_a_reduction_says_what_is_left_and_whose_data_it_holds(read):
    fault = {"fault": "crashed", "status": "crashed", "reason": "SIGSEGV", "reproducer": "my bug", "finished": False}
    fault |= {"ops": 1, "base_ops": 200, "lines": 9, "user_data": ["input 0"], "compiles": 12}
    text = read(save("r.json", [{"name": "net", **fault}], "reduce"))
    shown = ["net crashes, and 9 lines", "1 op of 200", "holds input 0", "sh 'my bug/run.sh'", "stopped early"]
    assert [words for words in shown if words not in text] == []
    sound = {"name": "net", "status": "ok", "compiles": 1}
    assert read(save("r.json", [sound], "reduce")).startswith("Nothing fails in net")
