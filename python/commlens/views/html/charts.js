// Bandwidth against size, and the traffic between ranks.
const MARK = 10; // pixels across
const SIDESTEPS = [0, 1, -1, 2, -2, 3, -3]; // in marks. Further aside, one would pass for another size.

/** Takes the nearest place at that height at which a mark covers no other, if there is one. */
function freePlace(taken, x, y) {
  const near = taken.filter((other) => Math.abs(other[1] - y) < MARK);
  const isFree = (at) => near.every((other) => Math.hypot(other[0] - at, other[1] - y) > MARK - 0.5);
  taken.push([SIDESTEPS.map((each) => x + each * MARK).find(isFree) ?? x, y]);
  return taken.at(-1);
}

function drawBandwidth({ series, leftOut }, alone = null) {
  const plot = $("#bandwidth .plot");
  const readout = $("#bandwidth .readout");
  if (!series.length) {
    $("#bandwidth .note").textContent = "No op has both a size and a time.";
    return;
  }
  const tint = (at) => `hsl(${(210 + at * 137.5) % 360} 70% 50%)`;
  const shown = series.map(([name, points], at) => ({ name, points, at })).filter(({ at }) => alone === null || at === alone);
  const points = shown.flatMap((each) => each.points);
  const [width, height, left] = [plot.clientWidth, 260, 74];
  const powers = points.map(([size]) => Math.log2(size));
  const [low, high] = [Math.floor(smallest(powers) - 0.5), Math.ceil(largest(powers) + 0.5)];
  const rates = points.flatMap((point) => point.slice(1, 4)).map(Math.log10);
  const [slowest, fastest] = [Math.floor(smallest(rates)), Math.floor(largest(rates, -Infinity)) + 1];
  const xOf = (power) => left + ((power - low) / (high - low)) * (width - left - 26);
  const yOf = (rate) => 8 + (height * (fastest - Math.log10(rate))) / (fastest - slowest);
  const taken = [];
  const marks = shown.flatMap(({ name, points: own, at }) => own.map(([size, median, slow, fast, bound]) => {
    const [x, y] = freePlace(taken, xOf(Math.log2(size)), yOf(median));
    const lines = [name, `${sizeText(size)}: ${bound ? ">=" : ""}${rateText(median)}`, `From ${rateText(slow)} to ${rateText(fast)}`];
    const circle = svg("circle", { class: "point", cx: x, cy: y, r: MARK / 2 - 1, stroke: tint(at), "stroke-width": 2, fill: bound ? "var(--paper)" : tint(at) });
    circle.onpointermove = circle.onpointerup = (pointer) => showTip(pointer, lines);
    return { circle, range: svg("line", { x1: x, x2: x, y1: yOf(slow), y2: yOf(fast), stroke: tint(at) }) };
  }));
  // A few powers of ten are too few lines to read a rate by.
  const multiples = fastest - slowest < 4 ? [1, 2, 5] : [1];
  const rules = ticksOf(slowest, fastest, 10, 1).values.flatMap((power) => multiples.map((each) => each * 10 ** power));
  plot.replaceChildren(svg("svg", { width, height: height + 44, role: "img", "aria-label": "The table of operations has these figures." },
    rules.filter((rate) => rate <= 10 ** fastest).flatMap((rate) => [
      svg("line", { class: "rule", x1: left, x2: xOf(high), y1: yOf(rate), y2: yOf(rate) }),
      label(left - 6, yOf(rate) + 4, rateText(rate), "end"),
    ]),
    ticksOf(low, high, (width - left) / 80, 1).values.map((power) => label(xOf(power), height + 24, sizeText(2 ** power))),
    label((left + width) / 2, height + 40, "size"),
    marks.map((each) => each.range),
    marks.map((each) => each.circle),
  ));
  const legend = $("#bandwidth .legend");
  if (!legend.children.length) legend.append(...series.map(([name], at) => html("button", {}, swatch(tint(at), name))));
  [...legend.children].forEach((button, at) => {
    button.ariaPressed = at === alone;
    button.onclick = () => drawBandwidth({ series, leftOut }, at === alone ? null : at);
  });
  readout.textContent = leftOut ? `The ${plural(leftOut, "op and size")} with the least time are left out; --json has all.` : "";
}

function drawTraffic({ merged, bytes }) {
  const plot = $("#traffic .plot");
  const count = bytes.length;
  const side = Math.min(plot.clientWidth - 70, Math.max(count, Math.min(40 * count, 300)));
  const box = { left: 58, top: 8, width: side, height: side };
  const most = largest(bytes.map((row) => largest(row)));
  // Any traffic at all is drawn so that it can be told from none.
  const shade = (value) => (value === null ? undefined : value && 0.15 + (0.85 * value) / most);
  const canvas = heatMap(box, count, count, (column, row) => shade(bytes[row][column]), "transfer");
  const ticks = ticksOf(0, count * merged - 1, side / 45, 1).values;
  const offsetOf = (rank) => ((Math.floor(rank / merged) + 0.5) * side) / count;
  const overlay = svg("svg", { width: plot.clientWidth, height: side + 44, role: "img", "aria-label": "Bytes by sender and receiver. The JSON report has them." },
    ticks.map((rank) => label(box.left - 6, box.top + offsetOf(rank) + 4, String(rank), "end")),
    ticks.map((rank) => label(box.left + offsetOf(rank), side + 24, String(rank))),
    label(box.left + side / 2, side + 40, "receiver"),
    filled(label(0, 0, "sender"), { transform: `translate(12 ${box.top + side / 2}) rotate(-90)` }, []),
  );
  const named = (at) => (merged > 1 ? `ranks ${at * merged}-${(at + 1) * merged - 1}` : `rank ${at}`);
  overlay.onpointermove = overlay.onclick = (event) => {
    const [x, y] = within(overlay, event);
    const [to, from] = [x - box.left, y - box.top].map((each) => clamp(Math.floor((each / side) * count), 0, count - 1));
    const value = bytes[from][to];
    $("#traffic .readout").textContent = `From ${named(from)} to ${named(to)}: ${value === null ? "unknown, for lack of a record" : value ? sizeText(value) : "nothing"}.`;
  };
  plot.replaceChildren(canvas, overlay);
  $("#traffic .legend").replaceChildren(
    swatch("var(--calm)", "nothing"),
    swatch("var(--transfer)", sizeText(most)),
    bytes.flat().includes(null) ? swatch(HATCHED, "unknown: a rank has no record") : "",
  );
}
