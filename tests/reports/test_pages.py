"""Pages, in headless Chromium."""

import re
from itertools import pairwise
from pathlib import Path

import numpy as np
import pypdfium2
import pytest

import tilegauge
from reports import made
from tilegauge.capture.overview import capture_result
from tilegauge.core.units import printable

MARKS = ".mark, path.point, .barlayer .point, path.js-line, path.js-fill"
PHONE = {"viewport": {"width": 390, "height": 844}, "has_touch": True, "is_mobile": True}
# What is cut off, or lies outside the window or its own card.
OUT_OF_VIEW = """parts => parts.filter(part => {
    const own = part.getBoundingClientRect(), card = part.closest('.card').getBoundingClientRect();
    const is_cut = part instanceof HTMLElement && part.scrollWidth > part.clientWidth + 1;
    const right = Math.min(card.right, document.documentElement.clientWidth);
    return own.height > 0 && (is_cut || own.left < card.left || own.right > right);
}).map(part => part.outerHTML)"""
READ = (
    ".mark, .name, .value, .ticks span, .legend li, td:not(:empty), .plot, .xtick text, .ytick text, .annotation text"
)


@pytest.fixture
def visit(browser):
    """Opens a page and waits for its charts. Whatever it complains of, or asks the network for, fails the test."""
    contexts, trouble = [], []

    def open_page(path, **device):
        contexts.append(browser.new_context(offline=True, **device))
        page, address = contexts[-1].new_page(), Path(path).absolute().as_uri()
        page.on("console", lambda message: message.type in ("error", "warning") and trouble.append(message.text))
        page.on("pageerror", lambda error: trouble.append(str(error)))
        page.on("request", lambda request: request.url == address or trouble.append(request.url))
        page.goto(address)
        page.wait_for_selector("html[data-drawn]", timeout=120_000)
        return page

    open_page.trouble = trouble
    yield open_page
    for context in contexts:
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
        ("compare", "1 of 3 compared. No regression", ["Ratios with their intervals"], "A"),
    ],
)
def test_the_page_of_each_verb(visit, measured, kind, finding, charts, column):
    page = visit(measured / f"{kind}.html")
    assert finding in page.inner_text("h1") and set(charts) <= set(drawn(page))
    card = page.locator(".rows").last
    if column:
        card = page.locator(".rows").filter(has=page.locator("th").get_by_text(column, exact=True)).last
        down, up = sorted_values(card, column), sorted_values(card, column)
        assert len(up) > 1 and up == sorted(up) == down[::-1]
    else:
        card.locator("th").first.click()
        names = card.locator("tbody td:first-child").all_inner_texts()
        assert names == sorted(names, key=str.lower) and card.locator("th[aria-sort]").count() == 1
    if kind == "bench":
        assert page.locator("figure").first.locator(".legend li").all_text_contents() == ["IREE", "numpy"]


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
    assert names[2] in page.locator(".name").all_text_contents()

    def shades(parts, paint):
        script = "(parts, paint) => parts.map(part => getComputedStyle(part)[paint])"
        return [int(colour[4:].split(",")[0]) for colour in page.eval_on_selector_all(parts, script, paint)]

    assert max(shades("body, figure", "backgroundColor")) < 60 and min(shades(".xtick text", "fill")) > 140
    page.click("#theme")
    assert min(shades("body, figure", "backgroundColor")) > 200 and max(shades(".xtick text", "fill")) < 110


@pytest.fixture
def everything(cli, shared):
    """A page with each kind of result, long names, and more rows than a table shows at first."""
    sweep = [made.row(f"layer_{n}", 1e4 * (n + 1), bytes=1e4 * (n + 1), gbps=1.0) for n in range(60)]
    made.save("sweep.json", sweep)
    made.save("profile.json", [made.encoder()], "profile")
    made.save("causes.json", [made.explained()], "profile")
    made.save("tune.json", [made.tuned_with_rewrites(status="unverified", reason="the output is 0 throughout")], "tune")
    made.comparison(
        "change.json",
        [made.slower("a", 1e6, 40e6), made.slower("b", 1e6, 2e6)],
        ratio=9,
        verdict="slower",
        ratio_low=8,
        ratio_high=10,
    )
    capture = shared / "captures" / "conv_softmax_task_3.14_flushed.ireeprof"
    assert cli("report tune.json profile.json causes.json sweep.json change.json -o all.html", capture).status == 0
    return "all.html"


def swipe_up(page, target):
    """Moves a finger up across the target, and returns how far the page scrolled."""
    target.evaluate("part => part.scrollIntoView({block: 'center'})")
    box, before = target.bounding_box(), page.evaluate("scrollY")
    touch = page.context.new_cdp_session(page)
    x, y = box["x"] + box["width"] / 2, box["y"] + box["height"] * 0.7
    for step, kind in enumerate(["touchStart", *["touchMove"] * 10]):
        touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [{"x": x + step, "y": y - 12 * step}]})
    page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")
    scrolled = page.evaluate("scrollY") - before
    touch.send("Input.dispatchTouchEvent", {"type": "touchCancel", "touchPoints": []})
    return scrolled


def test_on_a_phone_the_verdict_is_on_the_first_screen_and_bars_and_names_are_in_view(visit, everything):
    page = visit(everything, **PHONE)
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    verdict = page.get_by_text("unverified: the output is 0 throughout").first.bounding_box()
    assert verdict["y"] + verdict["height"] < 844
    assert page.locator(".mark").count() > 50 and page.eval_on_selector_all(READ, OUT_OF_VIEW) == []
    ranked = page.locator("figure").filter(has_text="Where the time goes").first
    assert ranked.locator(".mark").first.bounding_box()["width"] > 200
    name, origin = ranked.locator(".name").first.inner_text().splitlines()
    assert name.strip() == "3_matmul_128x384x384" and origin.startswith("18 calls, shared by 18 nodes")
    assert page.locator(".name, td").filter(has_text="/encoder/layer.1/attention/self/key/MatMul").count() == 2
    for ticks in page.locator(".ticks").all():
        boxes = [tick.bounding_box() for tick in ticks.locator("span").all()]
        assert boxes[1:] and all(a["x"] + a["width"] < b["x"] for a, b in pairwise(boxes))

    page.add_style_tag(content=".bars { min-width: 720px }")  # the check can fail
    assert page.eval_on_selector_all(READ, OUT_OF_VIEW) != []


def test_a_swipe_scrolls_unless_panning_was_chosen_and_a_mouse_zooms(cli, visit):
    cli("report -o p.html", made.save("p.json", [made.encoder()], "profile"))
    page = visit("p.html", **PHONE)
    plot, across = page.locator(".plot").first, "plot => plot.layout.xaxis.range"
    whole = plot.evaluate(across)
    assert swipe_up(page, page.locator(".bars").first) > 50 and swipe_up(page, plot) > 50
    assert plot.evaluate(across) == whole
    plot.locator("[data-title=Pan]").tap()
    assert swipe_up(page, plot) == 0

    page = visit("p.html")
    plot = page.locator(".plot").first
    plot.scroll_into_view_if_needed()
    box = plot.bounding_box()
    page.mouse.move(box["x"] + 150, box["y"] + 80)
    page.mouse.down()
    page.mouse.move(box["x"] + 300, box["y"] + 180, steps=4)
    page.mouse.up()
    low, high = plot.evaluate(across)
    assert whole[0] < low < high < whole[1]


def unreadable(sheet):
    """Gives the words of a printed sheet that leave too little ink, or that reach into its margin."""
    letters, pixels = sheet.get_textpage(), sheet.render(scale=2, grayscale=True).to_numpy().squeeze()
    height, width = pixels.shape
    assert np.median(pixels) > 240
    for number in range(letters.count_rects()):
        box = letters.get_rect(number)
        left, bottom, right, top = (int(2 * edge) for edge in box)
        if right > width - 60 or pixels[height - top - 1 : height - bottom + 1, left : right + 1].min() > 190:
            yield letters.get_text_bounded(*box)


@pytest.mark.parametrize("device", [{}, PHONE], ids=["desktop", "phone"])
def test_a_dark_page_prints_whole_and_dark_on_white(visit, everything, device):
    page = visit(everything, color_scheme="dark", **device)
    titles = page.locator(".xtitle").all_text_contents()
    sheets = list(pypdfium2.PdfDocument(page.pdf(format="A4")))
    text = "".join("".join(sheet.get_textpage().get_text_bounded().split()) for sheet in sheets)
    printed = ["layer_59default", "/encoder/layer.5/attention/self/value/MatMul", *titles]
    assert [words for words in printed if words.replace(" ", "") not in text] == []
    assert [words for sheet in sheets for words in unreadable(sheet)] == []
    assert page.locator(".rows .count").filter(has_text="of 60 rows").count() == 1  # the screen is as it was

    page.add_style_tag(content="h1 { color: white }")  # the check can fail
    assert any("Tuned" in words for words in unreadable(pypdfium2.PdfDocument(page.pdf(page_ranges="1"))[0]))


def test_small_things(cli, visit, everything):
    page = visit(everything)
    page.locator("pre").evaluate("listing => listing.remove()")  # whose text is no prose
    text = page.inner_text("main") + " ".join(page.locator("svg text").all_text_contents())
    assert "µs" not in text and "`" not in text and page.locator("code").first.inner_text() == "tilegauge tune"
    assert page.locator(".ticks").last.locator("span").all_inner_texts() == ["1x", "2x", "5x", "10x", "20x"]
    assert "It opens on the middle 100 of 120" in text

    for folder in ("monday", "tuesday"):
        Path(folder).mkdir()
        Path(folder, "result.json").write_text(tilegauge.Result("bench", {}, {}, [made.row("x")]).to_json())
    cli("report monday/result.json tuesday/result.json sweep.json -o two.html")
    page = visit("two.html")
    assert page.locator("nav a").all_inner_texts() == ["monday/result.json", "tuesday/result.json", "sweep.json"]
    assert re.fullmatch(r"\d{4}-\d\d-\d\d \d\d:\d\d UTC", page.locator(".circumstances li").first.inner_text())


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
    page = (measured / "bench.html").read_text()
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
