// Draws the data of page.py. Names reach the page only through textContent and asText().
"use strict";

const find = (selector) => document.querySelector(selector);
const data = JSON.parse(find("#data").textContent);
const [unitName, unit] = data.unit;

const COLUMNS = 600; // of the timeline, each of which shows its highest, lowest and last point
const FLAME_ROW = 24; // pixels
const LONGEST_LEGEND = 32;
const COLOURS = ["#4e79a7", "#f28e2b", "#59a14f", "#e15759", "#b07aa1", "#76b7b2", "#edc948",
                 "#9c755f", "#ff9da7", "#bab0ac"];
const FLAME_COLOURS = ["#fde2b8", "#fbc98e", "#f9d976", "#f7b58a", "#fcd0a1"];
const FONT = {family: "system-ui, sans-serif", size: 12, color: "#1f2933"};
const CONFIG = {responsive: true, displayModeBar: false, showTips: false, doubleClick: "autosize"};

// Plotly reads tags and entities in its text.
const asText = (name) => name.replace(/[&<>%]/g, (letter) => `&#${letter.charCodeAt(0)};`);

function formatBytes(size) {
  const power = Math.min(Math.floor(Math.log2(Math.max(size, 1)) / 10), 4);
  return `${(size / 1024 ** power).toFixed(power ? 2 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

function add(parent, tag, text = "") {
  const child = parent.appendChild(document.createElement(tag));
  child.textContent = text;
  return child;
}

function offer(parent, choices, choose) {
  for (const choice of choices) {
    const button = add(parent, "button", `by ${choice}`);
    button.onclick = () => {
      for (const each of parent.children) each.setAttribute("aria-pressed", each === button);
      choose(choice);
    };
  }
  parent.firstChild.click();
}

// The points to draw between two times. Drawing all would be slow, and show no more.
function pointsBetween(from, to) {
  const {seconds, live} = data;
  const after = (time) => seconds.findIndex((each) => each > time);
  const first = Math.max((after(from) < 0 ? seconds.length : after(from)) - 1, 0);
  const last = after(to) < 0 ? seconds.length - 1 : after(to);
  const columns = new Map();
  for (let at = first; at <= last; at++) {
    const column = Math.floor((seconds[at] - from) / (to - from) * COLUMNS);
    const [low, high] = columns.get(column) ?? [at, at];
    columns.set(column, [live[at] <= live[low] ? at : low, live[at] > live[high] ? at : high, at]);
  }
  return [...new Set([first, ...[...columns.values()].flat()])].sort((a, b) => a - b);
}

const view = {by: null, range: null};

function drawTimeline() {
  const [from, to] = view.range ?? [data.seconds[0], data.seconds.at(-1)];
  const points = pointsBetween(from, to);
  const x = points.map((at) => data.seconds[at]);
  const series = (name, sizes, line, more) => ({
    x,
    y: points.map((at) => sizes[at] / unit),
    text: points.map((at) => formatBytes(sizes[at])),
    name: asText(name.length > LONGEST_LEGEND ? `${name.slice(0, LONGEST_LEGEND)}…` : name),
    hovertemplate: "%{text}",
    mode: "lines",
    line: {shape: "hv", ...line},
    ...more,
  });
  // Stacked here, since Plotly would merge points that have one time.
  let below = points.map(() => 0);
  const traces = data.stacks[view.by].map(([name, sizes], index) => {
    const color = COLOURS[index % COLOURS.length];
    below = points.map((at, place) => below[place] + sizes[at] / unit);
    return series(name, sizes, {width: 0, color},
                  {y: below, fill: index ? "tonexty" : "tozeroy", fillcolor: color});
  });
  traces.push(series("live", data.live, {width: 0}, {showlegend: false}));
  if (data.held.length) traces.push(series("held", data.held, {width: 1.5, color: "#1f2933"}));
  const peak = data.live.reduce((most, size) => Math.max(most, size), 0);
  if (data.device.length) {
    // Beside a much larger process, the layers would be too thin to read. The legend shows it.
    const visible = data.device.some((size) => size > 4 * peak) ? "legendonly" : true;
    const line = {width: 1.5, color: "#7b8794", dash: "dot"};
    traces.push(series("device", data.device, line, {visible}));
  }
  const when = data.seconds[data.live.indexOf(peak)];
  const mark = {
    x: when, y: peak / unit, text: `peak ${formatBytes(peak)}`,
    ax: when < (from + to) / 2 ? 64 : -64, ay: -16, arrowhead: 2, arrowwidth: 1, bgcolor: "#fff",
  };
  return Plotly.react("timeline", traces, {
    font: FONT,
    margin: {l: 52, r: 8, t: 12, b: 40},
    hovermode: "x unified",
    legend: {traceorder: "reversed", itemdoubleclick: false, uirevision: view.by},
    showlegend: true,
    xaxis: {title: {text: "seconds"}, showgrid: false, zeroline: false, exponentformat: "none",
            ...(view.range ? {range: [...view.range]} : {autorange: true})},
    yaxis: {title: {text: unitName}, rangemode: "tozero", fixedrange: true, autorange: true},
    annotations: from <= when && when <= to ? [mark] : [],
  }, CONFIG);
}

function drawPeak(by) {
  const {rows, flame} = data.peak[by];
  const total = rows.reduce((sum, [, size]) => sum + size, 0);
  const table = find("#rows table");
  table.replaceChildren();
  for (const [name, size] of rows) {
    const row = add(table, "tr");
    for (const text of [formatBytes(size), `${Math.round(100 * size / total)}%`, name]) {
      add(row, "td", text);
    }
  }
  find("#peak").style.setProperty("--height", `${Math.max(300, FLAME_ROW * flame.depth)}px`);
  Plotly.newPlot("flame", [{
    type: "icicle",
    ids: flame.ids,
    parents: flame.parents,
    values: flame.sizes,
    labels: flame.names.map(asText),
    text: flame.sizes.map(formatBytes),
    branchvalues: "total",
    textinfo: "label",
    hoverinfo: "label+text+percent root",
    textposition: "middle center",
    textfont: FONT,
    tiling: {orientation: "v", flip: "y"},
    marker: {colors: flame.ids.map((id) => FLAME_COLOURS[id % FLAME_COLOURS.length])},
    leaf: {opacity: 1},
    pathbar: {visible: false},
  }], {font: FONT, margin: {l: 0, r: 0, t: 0, b: 0}, uniformtext: {minsize: 10, mode: "hide"}}, CONFIG);
}

document.title = find("#title").textContent = data.title;
find("#remarks").textContent = data.remarks;
for (const [size, name] of data.tiles) {
  const tile = add(find("#tiles"), "span");
  add(tile, "b", size);
  tile.append(name);
}
if (data.failure) {
  const {count, message} = data.failure;
  find("#failure").hidden = false;
  find("#failure h2").textContent = count > 1 ? `The last of ${count} failed requests` : "A request failed";
  find("#failure p").textContent = message;
}
for (const advice of data.advice) add(find("#advice"), "li", advice);

offer(find("#peak-by"), Object.keys(data.peak), drawPeak);
offer(find("#stack-by"), Object.keys(data.stacks), (by) => {
  view.by = by;
  drawTimeline();
});
// Hiding a layer would leave its room to the next one.
find("#timeline").on("plotly_legendclick", (event) => !event.data[event.curveNumber].fill);
find("#timeline").on("plotly_relayout", () => {
  const {autorange, range} = find("#timeline").layout.xaxis;
  view.range = autorange ? null : [...range];
  drawTimeline();
});
