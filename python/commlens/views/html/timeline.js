// One step's timeline. Times are microseconds from the step's start.
const PAGE_RANKS = 16;
const LANE = 13;
const MOST_LISTED = 300;
const PARTS = {
  wait: "waiting for another rank",
  queue: "queued behind another op",
  transfer: "transfer",
  unsplit: "in flight; its parts aren't known",
  open: "not ended when its rank was last seen",
  failed: "failed",
};

/** Gives each op the first lane of its rank that is free, and each rank its number of lanes. */
function prepareStep(run, step) {
  const ranks = new Map();
  for (const [rank, events] of groupBy(rowsOf(step.events), (each) => each.rank)) {
    const aligned = run.byRank.get(rank)?.aligned ?? true;
    const [shift, ends] = [aligned ? 0 : events[0].start, []];
    for (const event of events) {
      event.start -= shift;
      const free = ends.findIndex((end) => end <= event.start);
      event.lane = free < 0 ? ends.length : free;
      ends[event.lane] = event.start + (event.duration ?? 0);
    }
    ranks.set(rank, { rank, events, aligned, lanes: ends.length, end: largest(ends) });
  }
  // Without the others' clocks the first aligned op may lie anywhere.
  const aligned = [...ranks.values()].filter((each) => each.aligned);
  const origin = aligned.length < ranks.size ? -largest(aligned.map((each) => -each.events[0].start), -Infinity) : 0;
  for (const each of aligned) {
    each.end -= origin;
    for (const event of each.events) event.start -= origin;
  }
  return { ...step, byRank: ranks, path: aligned.length < ranks.size ? null : step.path };
}

function partsOf(event) {
  const { start, duration, wait, queue } = event;
  if (event.status !== "ok") return [[event.status === "failed" ? "failed" : "open", start, start + (duration ?? 0)]];
  const [met, end] = [start + (wait ?? 0), start + (duration ?? 0)];
  const rest = event.split ? [["queue", met, met + queue], ["transfer", met + queue, end]] : [["unsplit", met, end]];
  return [["wait", start, met], ...rest].filter(([part, from, to]) => to > from || part === "transfer" || part === "unsplit");
}

const micro = (us, bound) => timeText(us === null ? null : us / 1e6, bound);
const opText = (event) => `${event.op}${event.peer === null ? "" : ` ${event.op === "send" ? "to" : "from"} rank ${event.peer}`}`;
const transferOf = (event) => (event.split ? Math.max(event.duration - event.wait - event.queue, 0) : null);
const durationText = (event) => (event.status === "pending" && event.duration !== null ? ">=" : "") + micro(event.duration, event.bound && event.status === "ok");

function eventText(event) {
  const parts = event.split ? `: ${micro(event.wait)} waiting, ${micro(event.queue)} queued, ${micro(transferOf(event))} in transfer` : "";
  const length = event.duration === null ? "Only its launch is known" : `It took ${durationText(event)}${parts}`;
  const status = event.status === "ok" ? "" : event.status === "failed" ? ", and failed" : ", and had not ended";
  return `Rank ${event.rank}: ${opText(event)} on ${event.group ?? "an unknown group"}, ${sizeText(event.bytes)}${event.where ? `, at ${event.where}` : ""}. ${length}${status}.`;
}

/** The chosen rank, those that are named or on the path, and others from all over; or a page. */
function ranksToShow(step, choice) {
  const all = [...step.byRank.keys()];
  const pages = stretchesOf(all.length, Math.ceil(all.length / PAGE_RANKS));
  const select = $("#page");
  select.parentNode.hidden = pages.length < 2;
  const options = pages.map(([first, end], at) => html("option", { value: at }, `${all[first]}-${all[end - 1]}`));
  select.replaceChildren(html("option", { value: "" }, "the most telling"), ...options);
  select.value = pages[choice.page] ? choice.page : "";
  if (pages[choice.page]) return all.slice(...pages[choice.page]);
  const onPath = [...(step.path ?? [])].sort((a, b) => b[2] - b[1] - (a[2] - a[1])).map(([rank]) => rank);
  const telling = [...new Set([choice.rank, ...packed.named.slice(0, 4), ...onPath])].slice(0, PAGE_RANKS - 3);
  const spread = stretchesOf(all.length, PAGE_RANKS).map(([first]) => all[first]);
  return [...new Set([...telling, ...spread])].filter((rank) => step.byRank.has(rank)).slice(0, PAGE_RANKS).sort((a, b) => a - b);
}

function drawPanel(rows, path, span, axisTitle, choice, zoomTo) {
  const [width, left, top] = [$("#step .plot").clientWidth, 46, 4];
  const inner = width - left - 14;
  const xOf = (us) => left + (clamp(us - span[0], 0, span[1] - span[0]) / (span[1] - span[0])) * inner;
  const usOf = (x) => span[0] + ((x - left) / inner) * (span[1] - span[0]);
  const shapes = Object.fromEntries(Object.keys(PARTS).map((part) => [part, []]));
  const places = new Map();
  let bottom = top;
  for (const row of rows) {
    const lane = Math.max(Math.min(LANE, 104 / row.lanes), 2);
    places.set(row.rank, { row, lane, top: bottom + 7, bottom: bottom + 10 + lane * row.lanes });
    for (const event of row.events) {
      for (const [part, from, to] of partsOf(event)) {
        if (to < span[0] || from > span[1]) continue;
        const length = Math.max(xOf(to) - xOf(from), 1).toFixed(1);
        shapes[part].push(`M${xOf(from).toFixed(1)} ${bottom + 7 + lane * event.lane} h${length} v${lane - 1} h-${length}z`);
      }
    }
    bottom = places.get(row.rank).bottom;
  }
  const trail = (path ?? []).map(([rank, from, to], at) => {
    if (!places.has(rank) || to < span[0] || from > span[1]) return "";
    const joins = at > 0 && places.has(path[at - 1][0]) && from > span[0];
    return `${joins ? "L" : "M"}${xOf(from)} ${places.get(rank).top - 3} H${xOf(to)}`;
  });
  const { gap, values } = ticksOf(...span, inner / 100);
  const [scale, unit] = TIME_UNITS.find(([least]) => span[1] >= least * 2e6) ?? TIME_UNITS.at(-1);
  const decimals = clamp(Math.ceil(-Math.log10(gap / 1e6 / scale) - 1e-9), 0, 8);
  const band = svg("rect", { y: top, height: bottom - top, width: 0, fill: "var(--link)", opacity: 0.2 });
  const panel = svg("svg", { width, height: bottom + 36, role: "img", "aria-label": "The ops of this step, by rank. The list below has them as text." },
    [...places.values()].map((place) => [
      place.row.rank === choice.rank && svg("rect", { x: 0, y: place.top - 7, width, height: place.bottom - place.top + 7, fill: "var(--panel)" }),
      svg("line", { class: "rule", x1: left, x2: left + inner, y1: place.bottom, y2: place.bottom }),
      label(left - 6, (place.top + place.bottom) / 2 + 2, String(place.row.rank), "end", `rank-tick${place.row.rank === choice.rank ? " chosen" : ""}`),
    ]).flat(),
    values.map((us) => svg("line", { class: "rule", x1: xOf(us), x2: xOf(us), y1: top, y2: bottom + 4 })),
    values.map((us) => label(xOf(us), bottom + 16, (us / 1e6 / scale).toFixed(decimals), "middle", "time-tick")),
    label(left + inner / 2, bottom + 32, `${unit} ${axisTitle}`),
    label(0, bottom + 16, "rank", "start"),
    Object.entries(shapes).map(([part, list]) => list.length > 0 && svg("path", { class: part, d: list.join(""), fill: `var(--${part})` })),
    path && svg("path", { class: "path", d: trail.join("") }),
    band,
  );

  let pressed = null;
  const placeAt = (y) => [...places.values()].find((place) => y < place.bottom);
  const describe = (event) => {
    const [x, y] = within(panel, event);
    const place = placeAt(y);
    const distance = (each) => Math.max(xOf(each.start) - x, x - xOf(each.start + (each.duration ?? 0)), 0) + Math.abs(place.top + place.lane * (each.lane + 0.5) - y) / 4;
    const nearest = place?.row.events.reduce((best, each) => (distance(each) < distance(best) ? each : best));
    if (nearest && distance(nearest) < 8) $("#step .readout").textContent = eventText(nearest);
    return place;
  };
  panel.onpointerdown = (event) => (pressed = event.pointerType === "mouse" ? within(panel, event)[0] : null);
  panel.onpointermove = (event) => {
    describe(event);
    const [x] = within(panel, event);
    if (pressed !== null && event.buttons) filled(band, { x: Math.min(x, pressed), width: Math.abs(x - pressed) }, []);
  };
  panel.onclick = (event) => {
    const [x] = within(panel, event);
    const place = describe(event);
    if (pressed !== null && Math.abs(x - pressed) > 6) zoomTo([usOf(Math.min(x, pressed)), usOf(Math.max(x, pressed))]);
    else if (place) choose({ rank: place.row.rank });
  };
  return { panel, parts: Object.keys(PARTS).filter((part) => shapes[part].length) };
}

function pathText(path) {
  const total = (stretches) => stretches.reduce((sum, [, from, to]) => sum + to - from, 0);
  const work = [...groupBy(path.filter((each) => !each[3]), ([rank]) => rank)].map(([rank, own]) => [rank, total(own)]);
  const told = work.sort((a, b) => b[1] - a[1]).slice(0, 3).map(([rank, us]) => `${micro(us)} of rank ${rank}'s compute`);
  const rest = work.slice(3).reduce((sum, [, us]) => sum + us, 0);
  const parts = [...told, rest > 0 && `${micro(rest)} of other ranks' compute`, `${micro(total(path.filter((each) => each[3])))} of transfers`];
  return `The critical path is the chain that decided this step's length: ${parts.filter(Boolean).join(", ")}. Gaps between ops are compute.`;
}

const command = (text) => html("code", {}, `commlens ${text.replace("PATH", () => packed.paths)}`);

function aboutStep(run, step, choice, shown) {
  const notes = [step.path ? [pathText(step.path)] : ["No critical path is marked: that needs a finished step, with timed ops that are matched across ranks."]];
  if (shown < step.ranks) notes.push([`These are ${shown} of its ${plural(step.ranks, "rank")}.`]);
  if (step.byRank.size < step.ranks || step.leftOut) {
    const left = [step.byRank.size < step.ranks && plural(step.ranks - step.byRank.size, "rank"), step.leftOut && `the shortest ${plural(step.leftOut, "op")}`];
    notes.push([`This file leaves out ${left.filter(Boolean).join(" and ")}. `, command("export PATH --format perfetto -o timeline.json"), " has all."]);
  }
  if (!step.byRank.has(choice.rank)) notes.push([`Rank ${choice.rank} ${run.byRank.has(choice.rank) ? "has no op here" : "has no record"}.`]);
  return notes.map((parts) => html("p", {}, parts));
}

function listOps(step, choice) {
  const events = step.byRank.get(choice.rank)?.events ?? [];
  const listing = $("#step .listing");
  const some = events.length > MOST_LISTED ? `The first ${MOST_LISTED} of the` : "The";
  listing.hidden = !events.length;
  listing.firstChild.textContent = `${some} ${plural(events.length, "op")} of rank ${choice.rank} here, as a table`;
  const columns = [
    ["op", opText], ["group", (each) => each.group], ["line", (each) => each.where], ["size", (each) => sizeText(each.bytes)],
  ].map(([name, text]) => [name, packed.meanings[name], text]);
  listing.lastChild.replaceChildren(...tableOf(events.slice(0, MOST_LISTED), [
    ...columns,
    ["start", "on the axis above", (each) => micro(each.start)],
    ["duration", "from its start to its end; <= if that was only seen later, and >= if it had not ended", durationText],
    ["wait", packed.meanings.wait, (each) => micro(each.wait)],
    ["queue", packed.meanings.queue, (each) => micro(each.split ? each.queue : null)],
    ["transfer", packed.meanings.transfer, (each) => micro(transferOf(each))],
  ], 3));
}

function drawStep(run, step, choice) {
  $("#step h2").textContent = run.map ? `Step ${choice.step}` : "The timeline";
  for (const part of ["legend", "plot", "listing", "buttons", "readout"]) $(`#step .${part}`).hidden = !step;
  if (!step) {
    $("#page").parentNode.hidden = true;
    const known = run.map && choice.step >= run.map.firsts[0] && choice.step <= run.map.lasts.at(-1);
    const elsewhere = ["This file has no room for this step's ops. ", command(`report PATH --steps ${choice.step}-${choice.step} --html step.html`), " shows them."];
    $("#step .about").replaceChildren(html("p", { class: "warning" }, known ? elsewhere : "There is no op to show."));
    return;
  }
  const rows = ranksToShow(step, choice).map((rank) => step.byRank.get(rank));
  const whole = largest([...step.byRank.values()].map((each) => each.end), 1);
  const zoomTo = ([from, to]) => {
    const length = clamp(to - from, Math.min(10, whole), whole);
    step.span = [0, length].map((each) => each + clamp(from, 0, whole - length));
    drawStep(run, step, choice);
  };
  const span = step.span ?? [0, whole];
  const adrift = rows.filter((each) => !each.aligned);
  const origin = run.map && [...step.byRank.values()].every((each) => each.aligned) ? "from the start of the step" : "from the first op";
  const panels = [
    [rows.filter((each) => each.aligned), step.path, origin],
    ...adrift.map((row) => [[row], null, `from rank ${row.rank}'s first op; its clock can't be aligned`]),
  ].filter(([some]) => some.length).map(([some, path, title]) => drawPanel(some, path, span, title, choice, zoomTo));
  $("#step .plot").replaceChildren(...panels.map((each) => each.panel));
  const parts = [...new Set(panels.flatMap((each) => each.parts))];
  $("#step .legend").replaceChildren(
    ...parts.map((part) => swatch(`var(--${part})`, PARTS[part])),
    step.path ? swatch("linear-gradient(transparent 35%, var(--ink) 35% 65%, transparent 65%)", "critical path") : "",
  );
  $("#step .about").replaceChildren(...aboutStep(run, step, choice, rows.length));
  $("#step .readout").textContent ||= "Point at an op to read about it. Drag with the mouse to zoom in.";
  listOps(step, choice);
  const length = span[1] - span[0];
  const views = { in: [0.25, 0.75], out: [-0.5, 1.5], earlier: [-0.5, 0.5], later: [0.5, 1.5] };
  for (const button of document.querySelectorAll("[data-view]")) {
    button.onclick = () => zoomTo(views[button.dataset.view]?.map((share) => span[0] + share * length) ?? [0, whole]);
  }
}
