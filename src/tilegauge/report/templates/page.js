"use strict";
const ROWS_ON_A_PHONE = 10;
const FEWEST_TO_FILTER = 6;
const PRINTED_WIDTH = 660; // in pixels; a plot shrinks from that to fit narrower paper
const root = document.documentElement;
const narrow = matchMedia("(max-width: 760px)");
const dark = matchMedia("(prefers-color-scheme: dark)");

function paint(name) {
  return getComputedStyle(root).getPropertyValue(`--${name}`).trim();
}

// Only marks get their colours here. The style sheet colours text and grids, so they follow the theme and the paper.
async function draw(plot) {
  const painted = (key, value) => (key.endsWith("color") ? paint(value) : value);
  const { traces, layout } = JSON.parse(plot.nextElementSibling.textContent, painted);
  const axis = (own) => ({
    zeroline: false, automargin: true, ticklabelstandoff: 6, ...own,
    title: { standoff: 8, font: { size: 12 }, ...own?.title },
  });
  const styled = {
    ...layout,
    xaxis: axis(layout.xaxis),
    yaxis: axis(layout.yaxis),
    width: plot.clientWidth,
    height: plot.clientHeight,
    margin: { l: 4, r: 12, t: 26, b: 4 },
    showlegend: false,
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    font: { family: getComputedStyle(document.body).fontFamily, size: 12 },
    hoverlabel: { bgcolor: "#1b2230", bordercolor: paint("series9"), font: { color: "#fff" }, namelength: -1 },
    modebar: { bgcolor: "rgba(0,0,0,0)", color: paint("series9"), activecolor: paint("series0") },
  };
  // The buttons are listed, so that none that sends a chart away can come with a newer plotly.
  const modeBarButtons = [["zoom2d", "pan2d", "zoomIn2d", "zoomOut2d", "resetScale2d", "toImage"]];
  const displayModeBar = matchMedia("(hover: hover)").matches ? "hover" : true;
  const config = { displaylogo: false, showTips: false, typesetMath: false, displayModeBar, modeBarButtons };
  await Plotly.newPlot(plot, traces, styled, config);

  function fit(width) {
    if (width !== plot.layout.width) Plotly.relayout(plot, { width });
    plot.querySelectorAll(".main-svg").forEach((svg) => svg.setAttribute("viewBox", `0 0 ${width} ${styled.height}`));
  }
  new ResizeObserver(() => fit(plot.clientWidth)).observe(plot);
  addEventListener("beforeprint", () => fit(PRINTED_WIDTH));
  addEventListener("afterprint", () => fit(plot.clientWidth));
  // A swipe scrolls the page, unless the reader has pressed the button for panning.
  const keepSwipe = (event) => plot.layout.dragmode === "pan" || event.stopPropagation();
  plot.addEventListener("touchstart", keepSwipe, { capture: true, passive: true });
}

async function drawAll() {
  for (const plot of document.querySelectorAll(".plot")) {
    await new Promise((resume) => setTimeout(resume)); // the page can be read while its plots arrive
    await draw(plot);
  }
  root.dataset.drawn = "";
}

function useTheme(theme) {
  root.dataset.theme = theme;
  document.getElementById("theme").textContent = theme === "dark" ? "Light" : "Dark";
}

function makeInteractive(card) {
  const [body, filter, more] = ["tbody", "input", ".more"].map((part) => card.querySelector(part));
  const rows = Array.from(body.rows, (element) => ({
    element,
    text: Array.from(element.cells, (cell) => cell.textContent).join(" ").toLowerCase(),
  }));
  const collator = new Intl.Collator("en", { numeric: true });
  const first = narrow.matches ? ROWS_ON_A_PHONE : Number(card.dataset.first);
  let limit = first;

  // Rows out of view leave the document, so that a table of thousands costs the browser nothing.
  function show(most = limit) {
    const words = filter.value.toLowerCase().split(/\s+/);
    const kept = rows.filter((row) => words.every((word) => row.text.includes(word)));
    const shown = kept.slice(0, most).map((row) => row.element);
    shown.forEach((element) => (element.hidden = false));
    body.replaceChildren(...shown);
    more.hidden = kept.length <= most;
    const all = `${kept.length.toLocaleString("en")} ${kept.length === 1 ? "row" : "rows"}`;
    card.querySelector(".count").textContent = more.hidden ? all : `${most.toLocaleString("en")} of ${all}`;
  }

  function sortBy(heading) {
    const numeric = heading.classList.contains("n");
    const before = heading.getAttribute("aria-sort");
    const sign = (before ? before === "ascending" : numeric) ? -1 : 1;
    card.querySelectorAll("th").forEach((other) => other.removeAttribute("aria-sort"));
    heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
    for (const row of rows) {
      const cell = row.element.cells[heading.cellIndex];
      row.empty = cell.textContent === "";
      row.key = numeric ? Number(cell.dataset.v ?? 0) : cell.textContent;
    }
    // Empty cells go last either way.
    rows.sort((a, b) => a.empty - b.empty || sign * (numeric ? a.key - b.key : collator.compare(a.key, b.key)));
    show();
  }

  card.querySelectorAll("th").forEach((heading) => heading.addEventListener("click", () => sortBy(heading)));
  filter.addEventListener("input", () => {
    limit = first;
    show();
  });
  more.addEventListener("click", () => {
    limit *= 4;
    show();
  });
  addEventListener("beforeprint", () => show(Infinity));
  addEventListener("afterprint", () => show());
  filter.hidden = rows.length < FEWEST_TO_FILTER;
  show();
}

document.querySelectorAll(".rows").forEach(makeInteractive);
addEventListener("beforeprint", () => document.querySelectorAll("details").forEach((notes) => (notes.open = true)));
dark.addEventListener("change", () => useTheme(dark.matches ? "dark" : "light"));
document.getElementById("theme").addEventListener("click", () => useTheme(root.dataset.theme === "dark" ? "light" : "dark"));
useTheme(dark.matches ? "dark" : "light");
drawAll();
