// The address holds the choice of step, rank and grouping, and everything is drawn from it.
const run = await unpack(packed.run);
run.ranks = rowsOf(run.ranks).map((each, slot) => ({ ...each, slot }));
run.byRank = new Map(run.ranks.map((each) => [each.rank, each]));
run.ops = groupBy(rowsOf(run.ops), (each) => each.rank);
run.groups = groupBy(rowsOf(run.groups), (each) => each.rank);
run.staged = run.ranks.some((each) => each.stage > 0);
let opened = { key: undefined, step: null };

function currentChoice() {
  const address = new URLSearchParams(location.hash.slice(1));
  const number = (name, otherwise) => (/^\d{1,12}$/.test(address.get(name) ?? "") ? Number(address.get(name)) : otherwise);
  return {
    step: run.map ? number("step", Number(packed.firstStep ?? run.map.firsts[0])) : null,
    rank: Math.min(number("rank", packed.named[0] ?? run.ranks[0].rank), run.worldSize - 1),
    group: ["host", "stage"].includes(address.get("group")) ? address.get("group") : "rank",
    page: number("page", null),
  };
}

function choose(changes, { replace = false } = {}) {
  const entries = Object.entries({ ...currentChoice(), ...changes }).filter(([, value]) => value !== null && value !== "" && value !== "rank");
  history[replace ? "replaceState" : "pushState"](null, "", `#${new URLSearchParams(entries)}`);
  return draw();
}

async function draw() {
  const choice = currentChoice();
  const key = run.map ? String(choice.step) : "all";
  if (run.map) {
    drawMap(run, choice);
    $("#group").value = choice.group;
    $("#step-number").value = choice.step;
  }
  $("#rank-number").value = choice.rank;
  drawRank(run, choice);
  if (opened.key !== key) {
    $("#step .readout").textContent = "";
    opened = { key, step: Object.hasOwn(packed.steps, key) ? unpack(packed.steps[key]).then((step) => prepareStep(run, step)) : null };
  }
  const step = await opened.step;
  if (opened.key === key) drawStep(run, step, currentChoice());
}

function drawAll() {
  drawWaits();
  drawBandwidth(run.bandwidth);
  if (run.traffic) drawTraffic(run.traffic);
  return draw();
}

for (const [id, name] of [["group", "group"], ["page", "page"], ["step-number", "step"], ["rank-number", "rank"]]) {
  document.getElementById(id)?.addEventListener("change", (event) => choose({ [name]: event.target.value }));
}
for (const link of document.querySelectorAll(".jump")) {
  link.onclick = async (event) => {
    event.preventDefault();
    await choose({ page: null, ...Object.fromEntries(new URLSearchParams(link.hash.slice(1))) });
    $("#step").scrollIntoView();
    $("#step-number")?.focus({ preventScroll: true });
  };
}
if (run.map) {
  Object.assign($("#step-number"), { min: run.map.firsts[0], max: run.map.lasts.at(-1) });
  $("#group [value=stage]").disabled = !run.staged;
  $("#group [value=host]").disabled = !run.ranks.some((each) => each.host);
}
document.querySelectorAll("table.sorts").forEach(makeSortable);
let drawnWidth = innerWidth;
addEventListener("resize", () => drawnWidth !== (drawnWidth = innerWidth) && drawAll());
addEventListener("popstate", draw);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawAll);
await drawAll();
document.body.dataset.ready = true;
