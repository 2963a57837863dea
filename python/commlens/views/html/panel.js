// Draws some ranks' ops under one time axis, which stays in view while the ranks scroll past it.
const LANE = 17; // pixels, which a label fits into
const MOST_ROW_HEIGHT = 10 * LANE; // a rank with more ops in flight gets thinner lanes, without labels
const AXIS_HEIGHT = 36;
const GUTTER = 54; // for the ranks' names
const REACH = 8; // how near the pointer must be to an op, since a bar can be one pixel wide

const ruler = html("canvas").getContext("2d");
ruler.font = "12px system-ui, sans-serif";
const widthOf = (text) => ruler.measureText(text).width;

function timeAxis(span, ticks, xOf, width, title) {
  const [scale, unit] = TIME_UNITS.find(([least]) => span[1] >= least * 2e6) ?? TIME_UNITS.at(-1);
  const decimals = clamp(Math.ceil(-Math.log10(ticks.gap / 1e6 / scale) - 1e-9), 0, 8);
  return svg("svg", { class: "axis", width, height: AXIS_HEIGHT },
    label(width / 2, 14, `${unit} ${title}`),
    label(0, AXIS_HEIGHT - 5, "rank", "start"),
    ticks.values.map((us) => {
      const text = (us / 1e6 / scale).toFixed(decimals);
      return label(Math.min(xOf(us), width - widthOf(text) / 2), AXIS_HEIGHT - 5, text, "middle", "time-tick");
    }),
  );
}

/** The label of a bar that has room for one, and the outline of an op that a finding names. */
function captionOf(event, bar, right) {
  const texts = bar.height >= LANE - 1 && bar.width > 4 * REACH ? labelsOf(event) : [];
  const text = texts.find((each) => widthOf(each) < bar.width - 8);
  const y = bar.y + bar.height / 2 + 4;
  const inside = text ? label(bar.x + 4, y, text, "start", `caption ${event.status}`) : null;
  if (event.finding === null) return [inside];
  const name = opText(event);
  const fitsAfter = bar.x + bar.width + widthOf(name) + 6 < right;
  const beside = label(fitsAfter ? bar.x + bar.width + 5 : bar.x - 5, y, name, fitsAfter ? "start" : "end", "caption beside");
  return [svg("g", { class: "marked" }, svg("rect", bar), inside ?? beside)];
}

function rowHeading(place, isChosen, width) {
  const { row, top, bottom } = place;
  return [
    isChosen && svg("rect", { x: 0, y: top - 7, width, height: bottom - top + 7, fill: "var(--panel)" }),
    svg("line", { class: "rule", x1: GUTTER, x2: width, y1: bottom, y2: bottom }),
    label(GUTTER - 6, top + (row.atFault ? 5 : 12), String(row.rank), "end", `rank-tick${isChosen ? " chosen" : ""}`),
    row.atFault ? label(GUTTER - 6, top + 17, "at fault", "end", "fault") : null,
    row.absence ? label(GUTTER + 4, top + 12, row.absence, "start", "absence") : null,
  ];
}

function drawPanel(rows, path, span, axisTitle, chosenRank, zoomTo) {
  const width = $("#step .plot").clientWidth;
  const inner = width - GUTTER - 4;
  const xOf = (us) => GUTTER + (clamp(us - span[0], 0, span[1] - span[0]) / (span[1] - span[0])) * inner;
  const usOf = (x) => span[0] + ((x - GUTTER) / inner) * (span[1] - span[0]);
  const shapes = Object.fromEntries(Object.keys(PARTS).map((part) => [part, []]));
  const [places, captions] = [new Map(), []];
  let bottom = 0;
  for (const row of rows) {
    const [lane, top] = [clamp(MOST_ROW_HEIGHT / row.lanes, 2, LANE), bottom + 7];
    const barOf = (event, from, to) => ({ x: xOf(from), y: top + lane * event.lane, width: Math.max(xOf(to) - xOf(from), 1), height: lane - 1 });
    const bars = [];
    for (const event of row.events) {
      if (endOf(event) < span[0] || event.start > span[1]) continue;
      for (const [part, from, to] of partsOf(event)) {
        if (to < span[0] || from > span[1]) continue;
        const piece = barOf(event, from, to);
        shapes[part].push(`M${piece.x.toFixed(1)} ${piece.y} h${piece.width.toFixed(1)} v${piece.height} h-${piece.width.toFixed(1)}z`);
      }
      const bar = barOf(event, event.start, endOf(event));
      bars.push([event, bar]);
      captions.push(...captionOf(event, bar, width));
    }
    bottom = top + lane * row.lanes + 3;
    places.set(row.rank, { row, bars, top, bottom });
  }
  const trail = (path ?? []).map(([rank, from, to], at) => {
    if (!places.has(rank) || to < span[0] || from > span[1]) return "";
    const joins = at > 0 && places.has(path[at - 1][0]) && from > span[0];
    return `${joins ? "L" : "M"}${xOf(from)} ${places.get(rank).top - 3} H${xOf(to)}`;
  });
  const ticks = ticksOf(...span, inner / 100);
  const band = svg("rect", { height: bottom, width: 0, fill: "var(--link)", opacity: 0.2 });
  const ops = svg("svg", { class: "ops", width, height: bottom + 1, role: "img", "aria-label": "The ops of this step, by rank. The list below has them as text." },
    [...places.values()].flatMap((place) => rowHeading(place, place.row.rank === chosenRank, width)),
    ticks.values.map((us) => svg("line", { class: "rule", x1: xOf(us), x2: xOf(us), y1: 0, y2: bottom })),
    Object.entries(shapes).map(([part, list]) => list.length > 0 && svg("path", { class: part, d: list.join(""), fill: `var(--${part})` })),
    path && svg("path", { class: "path", d: trail.join("") }),
    svg("g", {}, captions),
    band,
  );
  followPointer(ops, band, [...places.values()], (from, to) => zoomTo([usOf(from), usOf(to)]));
  const panel = html("div", { class: "panel" }, timeAxis(span, ticks, xOf, width, axisTitle), ops);
  return { panel, parts: Object.keys(PARTS).filter((part) => shapes[part].length) };
}

/** Pointing describes an op, a click chooses its rank, and a drag with the mouse zooms in. */
function followPointer(ops, band, places, zoomBetween) {
  let pressedAt = null;
  const describe = (pointer) => {
    const [x, y] = within(ops, pointer);
    const place = places.find((each) => y < each.bottom);
    let [nearest, least] = [null, REACH];
    for (const [event, bar] of place?.bars ?? []) {
      const distance = Math.hypot(Math.max(bar.x - x, x - bar.x - bar.width, 0), Math.max(bar.y - y, y - bar.y - bar.height, 0));
      if (distance < least) [nearest, least] = [event, distance];
    }
    if (nearest) showTip(pointer, linesOf(nearest));
    else hideTip();
    return place;
  };
  ops.onpointerdown = (pointer) => {
    if (pointer.button) return;
    [pressedAt] = within(ops, pointer);
    ops.setPointerCapture(pointer.pointerId); // so that a drag may end outside the picture
  };
  ops.onpointermove = (pointer) => {
    describe(pointer);
    const [x] = within(ops, pointer);
    if (pressedAt !== null) filled(band, { x: Math.min(x, pressedAt), width: Math.abs(x - pressedAt) }, []);
  };
  ops.onpointerup = ops.onpointercancel = (pointer) => {
    const [from, to] = [pressedAt, within(ops, pointer)[0]];
    pressedAt = null;
    band.setAttribute("width", 0);
    if (from === null || pointer.type === "pointercancel") return;
    if (Math.abs(to - from) > REACH) {
      hideTip();
      zoomBetween(Math.max(Math.min(from, to), GUTTER), Math.max(from, to));
      return;
    }
    const place = describe(pointer);
    if (place) choose({ rank: place.row.rank });
  };
}
