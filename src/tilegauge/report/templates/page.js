"use strict";
const root = document.documentElement;

function paint(name) {
  return getComputedStyle(root).getPropertyValue(`--${name}`).trim();
}

// Only colours are looked up: a label that starts with a dollar sign is the user's text.
function painted(key, value) {
  if (!key.endsWith("color")) return value;
  return Array.isArray(value) ? value.map((name) => paint(name.slice(1))) : paint(value.slice(1));
}

function draw(figure) {
  const { traces, layout } = JSON.parse(figure.querySelector("script").textContent, painted);
  const axis = (own) => ({
    gridcolor: paint("line"), zeroline: false, automargin: true, ticklabelstandoff: 6, ...own,
    title: { standoff: 10, font: { size: 12, color: paint("muted") }, ...own?.title },
  });
  const themed = {
    ...layout,
    xaxis: axis(layout.xaxis),
    yaxis: axis(layout.yaxis),
    margin: { l: 10, r: 16, t: 28, b: 10 },
    paper_bgcolor: paint("card"),
    plot_bgcolor: paint("card"),
    font: { family: getComputedStyle(document.body).fontFamily, size: 12, color: paint("text") },
    legend: { orientation: "h", x: 0, y: 1.01, yanchor: "bottom", ...layout.legend },
    hoverlabel: { bgcolor: paint("card"), bordercolor: paint("muted"), font: { color: paint("text") }, namelength: -1 },
    modebar: { bgcolor: paint("card"), color: paint("muted"), activecolor: paint("text") },
  };
  // The buttons are listed, so that none that sends a chart away can come with a newer plotly.
  const modeBarButtons = [["zoom2d", "pan2d", "resetScale2d", "toImage"]];
  const config = { responsive: true, displaylogo: false, showTips: false, typesetMath: false, modeBarButtons };
  return Plotly.react(figure.querySelector(".chart"), traces, themed, config);
}

async function useTheme(theme) {
  root.dataset.theme = theme;
  delete root.dataset.drawn;
  document.getElementById("theme").textContent = theme === "dark" ? "Light" : "Dark";
  for (const figure of document.querySelectorAll("figure")) {
    await new Promise((resume) => setTimeout(resume)); // the page can be read while its charts arrive
    await draw(figure);
  }
  root.dataset.drawn = theme;
}

function makeInteractive(card) {
  const [body, filter, more] = ["tbody", "input", ".more"].map((part) => card.querySelector(part));
  const rows = Array.from(body.rows, (element) => ({
    element,
    text: Array.from(element.cells, (cell) => cell.textContent).join(" ").toLowerCase(),
  }));
  const collator = new Intl.Collator("en", { numeric: true });
  const first = Number(card.dataset.first);
  let limit = first;

  // Rows out of view leave the document, so that a table of thousands costs the browser nothing.
  function show() {
    const words = filter.value.toLowerCase().split(/\s+/);
    const kept = rows.filter((row) => words.every((word) => row.text.includes(word)));
    const shown = kept.slice(0, limit).map((row) => row.element);
    shown.forEach((element) => (element.hidden = false));
    body.replaceChildren(...shown);
    more.hidden = kept.length <= limit;
    const all = `${kept.length.toLocaleString("en")} ${kept.length === 1 ? "row" : "rows"}`;
    card.querySelector(".count").textContent = more.hidden ? all : `${limit.toLocaleString("en")} of ${all}`;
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
  show();
}

document.querySelectorAll(".rows").forEach(makeInteractive);
const dark = matchMedia("(prefers-color-scheme: dark)");
dark.addEventListener("change", () => useTheme(dark.matches ? "dark" : "light"));
document.getElementById("theme").addEventListener("click", () => useTheme(root.dataset.theme === "dark" ? "light" : "dark"));
useTheme(dark.matches ? "dark" : "light");
