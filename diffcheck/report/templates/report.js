"use strict";

const COLOURS = { numpy: "#2f6fbf", cupy: "#2f6fbf", torch: "#e0662b", jax: "#1b9273" };
const RED = "#c62f2f";

// Plotly reads tags and entities in its labels.
const plain = (text) => String(text).replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const axis = (text, more) => ({ title: { text }, zeroline: false, automargin: true, ...more });
const logAxis = (text) => axis(text, { type: "log", exponentformat: "e" });

const charts = {
  errors(byDtype, element) {
    const series = byDtype[element.parentElement.querySelector("select").value];
    const traces = Object.entries(series).flatMap(([backend, rows]) => {
      const color = COLOURS[backend], common = { x: rows.map((row) => row[0]), legendgroup: backend };
      const y = (column) => rows.map((row) => row[column]);
      return [
        { ...common, y: y(1), name: plain(backend), mode: "markers", marker: { color, size: 7 } },
        { ...common, y: y(2), name: "its allowance", mode: "lines", line: { color, width: 1, dash: "dot", shape: "hvh" } },
      ];
    });
    return [traces, { xaxis: axis("largest input", { tickprefix: "1e", tickformat: "d" }), yaxis: logAxis("relative error") }];
  },

  picture({ shape, rows, columns, ratios }) {
    const width = shape.at(-1), height = shape.slice(0, -1).reduce((a, b) => a * b, 1);
    const edges = (starts, end) => [...starts, end].map((at) => at - 0.5);
    const z = ratios.map((row) => row.map((ratio) => Math.log10(Math.max(ratio, 0.1))));
    const colorscale = [[0, "#eef5f0"], [0.25, "#b9dfc3"], [0.39, "#fdecc2"], [0.41, "#f0968a"], [1, "#8f1414"]];
    const colorbar = { tickvals: [-1, 0, 0.6, 2, 3], ticktext: ["0.1", "1", "4: fails", "100", "1000+"], thickness: 12 };
    const cells = { type: "heatmap", x: edges(columns, width), y: edges(rows, height), z, zmin: -1, zmax: 3, colorscale };
    const whole = (size) => (size < 12 ? { dtick: 1 } : {});
    return [
      [{ ...cells, colorbar, customdata: ratios, hovertemplate: "%{customdata} times the allowance<extra></extra>" }],
      { xaxis: axis("last axis", whole(width)), yaxis: axis("other axes", { autorange: "reversed", ...whole(height) }) },
    ];
  },

  losses(trials) {
    const traces = trials.flatMap((trial, number) => {
      const y = trial.losses.map((loss) => (typeof loss === "number" ? loss : null));
      const name = plain(`${trial.optimizer}, ${trial.backend}`), last = y.findLastIndex((loss) => loss !== null);
      const line = { width: 1.5, color: `hsl(${(210 + 137 * number) % 360}, 60%, 42%)` };
      const curve = { y, name, legendgroup: name, mode: "lines", line };
      const cross = { ...curve, x: [last], y: [y[last]], mode: "markers", showlegend: false };
      return trial.step ? [curve, { ...cross, marker: { symbol: "x", size: 10, color: RED } }] : [curve];
    });
    return [traces, { xaxis: axis("step"), yaxis: logAxis("loss"), showlegend: true }];
  },

  layers(rows) {
    const depth = new Map([...new Set(rows.map((row) => row.layer))].map((name, place) => [name, place]));
    const passes = [["excess", "forward", "circle"], ["backward_excess", "backward", "x"]];
    const traces = [...new Set(rows.map((row) => row.dtype))].flatMap((dtype, number) => passes.map(([key, pass, symbol]) => {
      const own = rows.filter((row) => row.dtype === dtype && row[key]);
      const marker = { symbol, size: 6, color: Object.values(COLOURS)[1 + number % 3] };
      const text = own.map((row) => plain(`${row.layer}: ${row.status}`));
      return { x: own.map((row) => depth.get(row.layer)), y: own.map((row) => row[key]), text, name: `${dtype}, ${pass}`, mode: "markers", marker };
    }));
    const failed = rows.filter((row) => row.status === "failed");
    const y = failed.map((row) => Math.max(row.excess ?? 1, row.backward_excess ?? 1));
    const ring = { symbol: "circle-open", size: 13, color: RED };
    traces.push({ x: failed.map((row) => depth.get(row.layer)), y, name: "failed", mode: "markers", marker: ring, hoverinfo: "skip" });
    return [traces, { xaxis: axis("depth: layers in the order in which they are called"), yaxis: logAxis("excess") }];
  },

  parting({ points, first }) {
    const common = { x: points.map((point) => point[0]), text: points.map((point) => plain(point[1])), mode: "lines" };
    const traces = [
      { ...common, name: "A", y: points.map((point) => point[2]), line: { width: 4, color: "#a9c6ea" } },
      { ...common, name: "B", y: points.map((point) => point[3]), line: { width: 1.5, color: COLOURS.torch } },
    ];
    const layout = { xaxis: axis("tensors, in the order of the run"), yaxis: logAxis("largest finite magnitude") };
    if (first !== null) {
      layout.shapes = [{ type: "line", x0: first, x1: first, yref: "paper", y0: 0, y1: 1, line: { color: RED } }];
      layout.annotations = [{ x: first, yref: "paper", y: 1, yanchor: "bottom", text: "they part", showarrow: false }];
    }
    return [traces, layout];
  },
};

function draw(element) {
  element.source ??= JSON.parse(element.querySelector("script").textContent);
  const [traces, layout] = charts[element.dataset.chart](element.source, element);
  const look = { margin: { t: 24, r: 10, b: 40, l: 60 }, font: { family: "system-ui, sans-serif" } };
  Plotly.react(element, traces, { ...look, ...layout }, { displayModeBar: false, responsive: true });
}

// Hundreds of charts would take long to draw at once.
const inSight = new IntersectionObserver((entries) => {
  for (const { target } of entries.filter((entry) => entry.isIntersecting)) {
    inSight.unobserve(target);
    draw(target);
  }
}, { rootMargin: "600px" });
document.querySelectorAll(".chart").forEach((chart) => inSight.observe(chart));

for (const select of document.querySelectorAll("#ops select")) {
  select.addEventListener("change", () => draw(select.closest("details").querySelector(".chart")));
}

function reveal(anchor, dtype) {
  const detail = document.getElementById(anchor);
  if (detail?.tagName !== "DETAILS") return;
  detail.open = true;
  const select = detail.querySelector("select");
  if (select && [...select.options].some((option) => option.value === dtype)) {
    select.value = dtype;
    draw(detail.querySelector(".chart"));
  }
}
reveal(location.hash.slice(1));
for (const link of document.querySelectorAll(".matrix a")) {
  link.addEventListener("click", () => reveal(link.hash.slice(1), link.dataset.dtype));
}

document.querySelector(".filters")?.addEventListener("input", () => {
  const name = document.getElementById("name-filter").value.trim().toLowerCase();
  const states = [...document.querySelectorAll(".filters :checked")].map((box) => box.value);
  for (const row of document.querySelectorAll(".matrix tbody tr")) {
    const link = row.querySelector("th a");
    row.hidden = !link.textContent.toLowerCase().includes(name) || !states.some((state) => row.querySelector(`.${state}`));
    document.getElementById(link.hash.slice(1)).hidden = row.hidden;
  }
});

for (const button of document.querySelectorAll(".repro button")) {
  button.addEventListener("click", async () => {
    const repro = button.closest("details"), code = repro.querySelector("pre");
    try {
      await navigator.clipboard.writeText(code.textContent);
      button.textContent = "Copied";
    } catch {  // browsers have no clipboard for a page served over plain HTTP
      repro.open = true;
      getSelection().selectAllChildren(code);
      button.textContent = "Selected";
    }
  });
}
