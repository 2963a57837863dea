// One step's timeline: which ranks and which span of time it shows, and what is said about it.
const PAGE_RANKS = 16;
const MOST_LISTED = 300;
const OPS_BEFORE_A_HANG = 10; // enough to recognise the place in the step, and few enough for labels
const LEAST_SPAN = 10; // microseconds, of which times have no fractions

/** The findings that happened in a step. One that blames the chosen rank comes first. */
function findingsIn(step, choice) {
  const marked = new Set(step.marked.map((each) => each.finding));
  const found = packed.findings.filter((each) => each.step === choice.step || marked.has(each.index));
  return found.sort((a, b) => b.ranks.includes(choice.rank) - a.ranks.includes(choice.rank));
}

/** The whole step, or the ops that a finding names, with a few before them. */
function openingSpan(run, step, marked) {
  const [first, last] = [smallest(marked.map((each) => each.start)), largest(marked.map((each) => each.start))];
  const before = [...step.byRank.values()].map((row) => row.events.filter((each) => each.start < first).slice(-OPS_BEFORE_A_HANG));
  if (!marked.length || !before.some((events) => events.length)) return [0, step.whole];
  const from = before.reduce((most, events) => (events.length > most.length ? events : most))[0].start;
  return [from, from + Math.max(2 * (last - from), 1e6 * (run.meanStep ?? 0))];
}

/** Moves a span into the step, and rounds it as the address has it. */
function fitted([from, to], step) {
  const length = Math.round(clamp(to - from, Math.min(LEAST_SPAN, step.whole), step.whole));
  const start = Math.round(clamp(from, 0, step.whole - length));
  return [start, start + length];
}

/** The chosen rank, with a page of others or else those that tell most. Ranks at fault come first. */
function ranksToShow(step, choice, atFault, marked) {
  const all = [...step.byRank.keys()];
  const pages = stretchesOf(all.length, Math.ceil(all.length / PAGE_RANKS));
  const select = $("#page");
  select.parentNode.hidden = pages.length < 2;
  const options = pages.map(([first, end], at) => html("option", { value: at }, `${all[first]}-${all[end - 1]}`));
  select.replaceChildren(html("option", { value: "" }, "the most telling"), ...options);
  select.value = pages[choice.page] ? choice.page : "";

  const onPath = [...(step.path ?? [])].sort((a, b) => b[2] - b[1] - (a[2] - a[1])).map(([rank]) => rank);
  const named = [...marked.slice(0, 4).map((each) => each.rank), ...packed.named.slice(0, 4), ...onPath];
  const telling = [...new Set([...atFault.slice(0, PAGE_RANKS / 2), ...named.filter((rank) => step.byRank.has(rank))])];
  const spread = stretchesOf(all.length, PAGE_RANKS).map(([first]) => all[first]);
  const some = pages.length < 2 ? [...telling, ...all] : [...new Set([...telling.slice(0, PAGE_RANKS - 3), ...spread])].slice(0, PAGE_RANKS);
  const others = pages[choice.page] ? all.slice(...pages[choice.page]) : some;
  return [...new Set([choice.rank, ...others])].sort((a, b) => atFault.includes(b) - atFault.includes(a) || a - b);
}

/** A rank without ops here gets a row that says why. */
function rowOf(run, step, rank) {
  const here = run.map ? "in this step" : "here";
  const absence = !run.byRank.has(rank) ? "It has no record." : step.ranks.includes(rank) ? "This file has no room for its ops." : `It has no op on record ${here}.`;
  return step.byRank.get(rank) ?? { rank, events: [], aligned: true, lanes: 1, absence };
}

function pathText(path, stepS) {
  const total = (stretches) => stretches.reduce((sum, [, from, to]) => sum + to - from, 0);
  const work = [...groupBy(path.filter((each) => !each[3]), ([rank]) => rank)].map(([rank, own]) => [rank, total(own)]);
  const told = work.sort((a, b) => b[1] - a[1]).slice(0, 3).map(([rank, us]) => `${micro(us)} of rank ${rank}'s compute`);
  const rest = work.slice(3).reduce((sum, [, us]) => sum + us, 0);
  const parts = [...told, rest > 0 && `${micro(rest)} of other ranks' compute`, `${micro(total(path.filter((each) => each[3])))} of transfers`];
  // Rounding each part to three digits can't add this much.
  const isLonger = stepS !== null && total(path) > 1.01e6 * stepS;
  const why = isLonger ? ` That is more than the step's ${timeText(stepS)}, since ranks begin and end a step at different times.` : "";
  return `The critical path is the chain that decided this step's length: ${parts.filter(Boolean).join(", ")}.${why} Gaps between ops are compute.`;
}

const command = (text) => html("code", {}, `commlens ${text.replace("PATH", () => packed.paths)}`);

function aboutStep(run, step, choice, rows, marked, span) {
  const notes = [];
  const names = [...new Set(marked.map(placeText))];
  if (names.length) notes.push([html("b", {}, `The finding is at ${names.slice(0, 3).join("; ")}${names.length > 3 ? `; and ${names.length - 3} more` : ""}, outlined below.`)]);
  if (step.path) notes.push([pathText(step.path, lengthOf(run.map, choice.step))]);
  else if (!names.length) notes.push(["No critical path is marked: that needs a finished step, with timed ops that are matched across ranks."]);
  const shown = rows.filter((each) => each.events.length).length;
  if (shown < step.ranks.length) notes.push([`These are ${shown} of its ${plural(step.ranks.length, "rank")}.`]);
  if (step.byRank.size < step.ranks.length || step.leftOut) {
    const left = [step.byRank.size < step.ranks.length && plural(step.ranks.length - step.byRank.size, "rank"), step.leftOut && `the shortest ${plural(step.leftOut, "op")}`];
    notes.push([`This file leaves out ${left.filter(Boolean).join(" and ")}. `, command("export PATH --format perfetto -o timeline.json"), " has all."]);
  }
  const part = span[1] - span[0] < step.whole ? ` This is ${micro(span[1] - span[0])} of ${micro(step.whole)}.` : "";
  notes.push([`Point at an op to read about it, and drag with the mouse to zoom in.${part}`]);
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
  for (const part of ["legend", "plot", "listing", "buttons"]) $(`#step .${part}`).hidden = !step;
  if (!step) {
    $("#page").parentNode.hidden = true;
    const elsewhere = ["This file doesn't have this step's ops. ", command(`report PATH --steps ${choice.step}-${choice.step} --html step.html`), " shows those that are on record."];
    $("#step .about").replaceChildren(html("p", { class: "warning" }, run.map ? elsewhere : "There is no op to show."));
    return;
  }
  const findings = findingsIn(step, choice);
  const atFault = findings.flatMap((each) => each.ranks);
  const marked = step.marked.filter((each) => each.finding === findings[0]?.index);
  const rows = ranksToShow(step, choice, atFault, marked).map((rank) => ({ ...rowOf(run, step, rank), atFault: atFault.includes(rank) }));
  const opening = fitted(openingSpan(run, step, marked), step);
  const span = choice.zoom ? fitted(choice.zoom, step) : opening;
  const zoomTo = (wanted) => {
    const zoom = fitted(wanted, step).join("-");
    choose({ zoom: zoom === opening.join("-") ? null : zoom });
  };
  const panels = [
    [rows.filter((each) => each.aligned), step.path, step.path?.[0][1] === 0 ? "from the start of the critical path" : "from the first op"],
    ...rows.filter((each) => !each.aligned).map((row) => [[row], null, `from rank ${row.rank}'s first op; its clock can't be aligned`]),
  ].filter(([some]) => some.length).sort(([a], [b]) => b[0].atFault - a[0].atFault).map(([some, path, title]) => drawPanel(some, path, span, title, choice.rank, zoomTo));
  $("#step .plot").replaceChildren(...panels.map((each) => each.panel));
  const parts = [...new Set(panels.flatMap((each) => each.parts))];
  $("#step .legend").replaceChildren(
    ...parts.map((part) => swatch(`var(--${part})`, PARTS[part])),
    step.path ? swatch("linear-gradient(transparent 35%, var(--ink) 35% 65%, transparent 65%)", "critical path") : "",
  );
  $("#step .about").replaceChildren(...aboutStep(run, step, choice, rows, marked, span));
  listOps(step, choice);
  const length = span[1] - span[0];
  const views = { in: [0.25, 0.75], out: [-0.5, 1.5], earlier: [-0.5, 0.5], later: [0.5, 1.5] };
  for (const button of document.querySelectorAll("[data-view]")) {
    button.onclick = () => zoomTo(views[button.dataset.view]?.map((share) => span[0] + share * length) ?? [0, step.whole]);
  }
}
