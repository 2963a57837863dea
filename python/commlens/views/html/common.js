// What every chart needs. Text only ever enters the page as a text node or an attribute.
const packed = JSON.parse(document.getElementById("packed").textContent);
const $ = (selector) => document.querySelector(selector);

async function unpack(text) {
  const bytes = Uint8Array.from(atob(text), (char) => char.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

function rowsOf(columns) {
  const lists = Object.entries(columns).map(([name, column]) => [
    name,
    column.texts ? column.index.map((at) => column.texts[at] ?? null) : column,
  ]);
  return lists[0][1].map((_, row) => Object.fromEntries(lists.map(([name, list]) => [name, list[row]])));
}

function groupBy(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    const key = keyOf(item);
    (groups.get(key) ?? groups.set(key, []).get(key)).push(item);
  }
  return groups;
}

const largest = (values, least = 0) => values.reduce((most, value) => (value > most ? value : most), least);
const smallest = (values) => values.reduce((least, value) => Math.min(value, least), Infinity);
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const colour = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`).trim();

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  for (const child of children.flat()) if (child !== null && child !== false) element.append(child);
  return element;
}
const html = (tag, attributes = {}, ...children) => filled(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const label = (x, y, text, anchor = "middle", style = "") => svg("text", { x, y, "text-anchor": anchor, class: style }, text);
const swatch = (fill, text) => html("span", {}, html("i", { style: `background: ${fill}` }), text);
const HATCHED = "repeating-linear-gradient(135deg, var(--unjudged) 0 2px, var(--paper) 2px 6px)";

const digits = (value) => (value >= 99.95 ? Math.round(value).toLocaleString("en") : String(Number(value.toPrecision(3))));
const plural = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

function scaled(value, units) {
  if (value === null || value === undefined) return "-";
  const [scale, unit] = units.find(([least]) => value >= least * 0.9995) ?? units.at(-1);
  return value > 0 ? `${digits(value / scale)} ${unit}` : "0";
}
const TIME_UNITS = [[1, "s"], [1e-3, "ms"], [1e-6, "us"]];
const LEAST_TIME = 0.05e-6; // less is an error of rounding, which the report's own tables show as 0 too
const timeText = (seconds, bound = false) => (bound && seconds !== null ? "<=" : "") + scaled(seconds && seconds * (seconds >= LEAST_TIME), TIME_UNITS);
const sizeText = (bytes) => scaled(bytes, ["TiB", "GiB", "MiB", "KiB", "B"].map((unit, at) => [1024 ** (4 - at), unit]));
const rateText = (rate) => scaled(rate, [[1e9, "GB/s"], [1e6, "MB/s"], [1e3, "kB/s"], [1, "B/s"]]);

/** About `count` round values from low to high, and the distance between them. */
function ticksOf(low, high, count, least = 0) {
  const rough = Math.max((high - low) / Math.max(count, 1), least, 1e-12);
  const power = 10 ** Math.floor(Math.log10(rough));
  const gap = [1, 2, 5, 10].map((each) => each * power).find((each) => each >= rough);
  const first = Math.ceil(low / gap);
  return { gap, values: Array.from({ length: Math.floor(high / gap) - first + 1 }, (_, at) => (first + at) * gap) };
}

/** Where the pointer is within an element. */
function within(element, event) {
  const box = element.getBoundingClientRect();
  return [event.clientX - box.left, event.clientY - box.top];
}

/** Paints a grid. `valueAt` gives a share from 0 to 1, null for unknown, or undefined for absent. */
function heatMap(box, columns, rows, valueAt, tint) {
  const [width, height] = [Math.round(box.width), Math.round(box.height)];
  const canvas = html("canvas", { width, height, style: `left: ${box.left}px; top: ${box.top}px` });
  const context = canvas.getContext("2d");
  const rgb = (name) => [1, 3, 5].map((at) => parseInt(colour(name).slice(at, at + 2), 16));
  const [calm, hot, unjudged, paper] = ["calm", tint, "unjudged", "paper"].map(rgb);
  const shades = Array.from({ length: 65 }, (_, level) => calm.map((each, at) => each + ((hot[at] - each) * level) / 64));
  const image = context.createImageData(width, height);
  for (let y = 0; y < height; y++) {
    const row = Math.floor((y * rows) / height);
    for (let x = 0, column = -1, value; x < width; x++) {
      if (column !== Math.floor((x * columns) / width)) value = valueAt((column = Math.floor((x * columns) / width)), row);
      const absent = (x + y) % 8 < 3 ? unjudged : paper;
      const shade = value === undefined ? absent : value === null ? unjudged : shades[Math.round(64 * Math.min(value, 1))];
      const at = 4 * (y * width + x);
      [image.data[at], image.data[at + 1], image.data[at + 2], image.data[at + 3]] = [shade[0], shade[1], shade[2], 255];
    }
  }
  context.putImageData(image, 0, 0);
  return canvas;
}

/** `columns` are a name, its meaning, and a function that gives a row's text. */
function tableOf(rows, columns, figuresFrom) {
  const style = (at) => ({ class: at >= figuresFrom ? "figures" : "" });
  const head = columns.map(([name, meaning], at) => html("th", { scope: "col", title: meaning, ...style(at) }, name));
  const body = rows.map((row) => html("tr", {}, columns.map(([, , text], at) => html("td", style(at), text(row) ?? "-"))));
  const terms = columns.map(([name, meaning]) => html("div", {}, html("dt", {}, name), " ", html("dd", {}, `${meaning}.`)));
  const table = html("table", {}, html("thead", {}, html("tr", {}, head)), html("tbody", {}, body));
  return [html("div", { class: "scroll", tabindex: 0 }, table), html("dl", { class: "terms" }, terms)];
}
