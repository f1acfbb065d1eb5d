"""Pages, in headless Chromium."""

from pathlib import Path

import numpy as np
import pytest

import tilegauge
from reports import made
from tilegauge.capture.overview import capture_result
from tilegauge.core.units import printable

MARKS = "path.point, .bars .point, path.js-line, path.js-fill, path.box"


@pytest.fixture
def visit(browser):
    """Opens a page and waits for its charts. Whatever it complains of, or asks the network for, fails the test."""
    context, trouble = browser.new_context(offline=True), []

    def open_page(path, **media):
        page, address = context.new_page(), Path(path).absolute().as_uri()
        page.emulate_media(**media)
        page.on("console", lambda message: message.type in ("error", "warning") and trouble.append(message.text))
        page.on("pageerror", lambda error: trouble.append(str(error)))
        page.on("request", lambda request: request.url == address or trouble.append(request.url))
        page.goto(address)
        page.wait_for_selector("html[data-drawn]", timeout=120_000)
        return page

    open_page.trouble = trouble
    yield open_page
    context.close()
    assert not trouble


def drawn(page):
    """The titles of the charts, each of which must show something."""
    script = "(all, marks) => all.map(f => [f.querySelector('h2').textContent, f.querySelectorAll(marks).length])"
    charts = page.eval_on_selector_all("figure", script, MARKS)
    assert all(marks for _, marks in charts), charts
    return [title for title, _ in charts]


def sorted_values(card, title):
    heading = card.locator("th").filter(has=card.page.get_by_text(title, exact=True))
    heading.click()
    cells = card.locator(f"tbody td:nth-child({heading.evaluate('th => th.cellIndex') + 1})[data-v]")
    return [float(value) for value in cells.evaluate_all("cells => cells.map(cell => cell.dataset.v)")]


@pytest.mark.parametrize(
    ("kind", "finding", "charts", "column"),
    [
        ("bench", "of the peer's speed", ["Speed against size", "Roofline", "Latency distribution"], "median"),
        ("tune", " fast", ["Before and after", "The search's progress"], "rated"),
        ("profile", "net takes", ["Where the time goes", "Roofline", "Latency distribution", "Memory over time"], None),
        ("capture", "100% of the kernel", ["Where the time goes", "Timeline of dispatches", "Memory over time"], None),
        ("compare", "No regression", ["Ratios with their intervals"], "A"),
    ],
)
def test_the_page_of_each_verb(visit, measured, kind, finding, charts, column):
    page = visit(measured / f"{kind}.html")
    assert finding in page.inner_text("h1") and set(charts) <= set(drawn(page))
    card = page.locator(".rows").last
    if column:
        down, up = sorted_values(card, column), sorted_values(card, column)
        assert len(up) > 1 and up == sorted(up) == down[::-1]
    else:
        card.locator("th").first.click()
        names = card.locator("tbody td:first-child").all_inner_texts()
        assert names == sorted(names, key=str.lower) and card.locator("th[aria-sort]").count() == 1
    if kind == "bench":
        assert page.locator("figure").first.locator(".legendtext").all_text_contents() == ["IREE", "numpy"]


def test_several_results_with_hostile_names_in_both_themes(cli, visit, shared):
    names = made.HOSTILE
    made.save("sweep.json", [made.row(name, 1e6 * n, speedup=n) for n, name in enumerate(names, 1)], cpu=names[0])
    made.save("tuned.json", [made.tuned_model(names[1])], "tune")
    for path, size in (("old.json", 1e6), ("new.json", 3e6)):
        made.save(path, [made.model(names[0], dict.fromkeys(names, size))], "profile")
    cli("compare old.json new.json -o change.json")
    capture = shared / "captures" / "conv_softmax_task_3.14_flushed.ireeprof"
    assert cli("report sweep.json tuned.json old.json change.json -o all.html", capture).status == 0
    page = visit("all.html", color_scheme="dark")
    titles = " ".join(drawn(page))
    assert all(part in titles for part in ("Configurations", "before and after", "explain the change", "whole run"))
    assert page.locator("nav a").count() == page.locator("section").count() == 5
    assert page.locator("main img, main a").count() == 0 and page.evaluate("window.ran") is None
    cells = page.locator(".rows").first.locator("tbody td:first-child").all_text_contents()
    assert cells == list(map(printable, names))
    assert names[2] in page.locator(".ytick").all_text_contents()

    def shades():
        script = "parts => parts.map(part => getComputedStyle(document.querySelector(part)).backgroundColor)"
        return [int(colour[4:].split(",")[0]) for colour in page.evaluate(script, ["body", ".main-svg"])]

    assert max(shades()) < 60
    page.click("#theme")
    page.wait_for_selector("html[data-drawn=light]", timeout=120_000)
    assert min(shades()) > 200


def test_five_thousand_rows_make_a_small_page_that_sorts_and_filters(cli, visit):
    made.save("big.json", [made.row(f"layer_{n}", 1e5 + n * 7919 % 5000 * 1e3) for n in range(5000)])
    cli("report big.json -o big.html")
    assert Path("big.html").stat().st_size < 15e6
    page = visit("big.html")
    card = page.locator(".rows")
    assert "Speed against size" in drawn(page) and card.locator(".count").inner_text() == "50 of 5,000 rows"
    assert sorted_values(card, "median")[0] == max(row["median_ns"] for row in tilegauge.load("big.json").results)
    card.locator(".more").click()
    assert card.locator("tbody tr").count() == 200
    card.locator("input").fill("OK layer_499")
    assert card.locator("tbody tr").count() == 11


@pytest.mark.fast
def test_the_checks_on_a_page_can_fail(visit, measured):
    page = (measured / "compare.html").read_text()
    start, end = page.index("<script>"), page.rindex("</script>")
    Path("bad.html").write_text(
        f'{page[:start]}<img src="http://127.0.0.1:9/x">{page[end + 9 :]}'.replace("<html", "<html data-drawn", 1)
    )
    with pytest.raises(AssertionError):
        drawn(visit("bad.html"))
    assert visit.trouble
    visit.trouble.clear()


def test_a_long_capture_shrinks_to_a_fixed_size_and_keeps_its_totals(measured):
    capture = tilegauge.read_capture(measured / "run.ireeprof")
    count = 200_000
    dispatches = {name: np.resize(column, count) for name, column in capture["dispatches"].items()}
    dispatches |= {"start_ns": 1000 * np.arange(count), "duration_ns": np.full(count, 250)}
    result = capture_result(tilegauge.Capture(True, 0, (), {**capture, "dispatches": dispatches}))
    assert len(result.to_json()) < 200_000 and result.results[0]["total_ns"] == 250 * count
    assert result.summary["timeline"]["busy"][0] == [pytest.approx(0.25, abs=0.001)] * 400
