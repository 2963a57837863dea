// Everything is drawn from the run and from the reader's choice, which the controls change.
const run = await unpack(packed.run);
run.ranks = rowsOf(run.ranks).map((each, slot) => ({ ...each, slot }));
run.byRank = new Map(run.ranks.map((each) => [each.rank, each]));
run.ops = groupBy(rowsOf(run.ops), (each) => each.rank);
run.groups = groupBy(rowsOf(run.groups), (each) => each.rank);
run.staged = run.ranks.some((each) => each.stage > 0);
let choice = choiceOf(run, {});
let opened = { key: undefined, step: null };

/** The parameters that can be chosen. A section of the page says why any others can't. */
function accepted(parameters, section) {
  const entries = Object.entries(parameters).map(([name, value]) => [name, value, refusalOf(run, name, String(value))]);
  for (const each of document.querySelectorAll(".refusal")) each.textContent = "";
  $(`#${section} .refusal`).textContent = entries.map(([, , refusal]) => refusal).filter(Boolean).join(" ");
  return Object.fromEntries(entries.filter(([, , refusal]) => !refusal));
}

function choose(changes, { replace = false } = {}) {
  const before = choice;
  choice = choiceOf(run, { ...parametersOf(before), ...accepted(changes, "rank" in changes ? "rank" : "step") });
  if (choice.step !== before.step) choice.zoom = null;
  keepInAddress(choice, replace);
  return draw();
}

/** An address that the reader has entered or followed opens at what it names. */
async function followAddress(isNew) {
  const parameters = parametersIn(location);
  const section = "step" in parameters || "zoom" in parameters ? "step" : "rank";
  choice = choiceOf(run, accepted(parameters, section));
  await draw();
  if (isNew && (section === "step" || "rank" in parameters)) $(`#${section}`).scrollIntoView();
}

// A notebook may load the page into a frame that is still hidden, in which nothing can be measured.
const isHidden = () => !document.body.clientWidth;

async function draw() {
  if (isHidden()) return;
  const key = run.map ? String(choice.step) : "all";
  if (run.map) {
    drawMap(run, choice);
    $("#group").value = choice.group;
    $("#step-number").value = choice.step;
  }
  $("#rank-number").value = choice.rank;
  drawRank(run, choice);
  if (opened.key !== key) {
    opened = { key, step: Object.hasOwn(packed.steps, key) ? unpack(packed.steps[key]).then((step) => prepareStep(run, step)) : null };
  }
  const step = await opened.step;
  if (opened.key === key) drawStep(run, step, choice);
}

function drawFixedCharts() {
  if (isHidden()) return;
  drawWaits();
  drawBandwidth(run.bandwidth);
  if (run.traffic) drawTraffic(run.traffic);
}

function drawAll() {
  drawFixedCharts();
  return draw();
}

for (const [id, name] of [["group", "group"], ["page", "page"], ["step-number", "step"], ["rank-number", "rank"]]) {
  document.getElementById(id)?.addEventListener("change", (event) => choose({ [name]: event.target.value }));
}
for (const link of document.querySelectorAll(".jump")) {
  link.onclick = async (event) => {
    event.preventDefault();
    await choose({ page: null, zoom: null, ...parametersIn(link) });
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
let drawnWidth = document.body.clientWidth;
addEventListener("resize", () => drawnWidth !== (drawnWidth = document.body.clientWidth) && drawAll());
addEventListener("popstate", (event) => followAddress(!event.state));
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawAll);
drawFixedCharts();
await followAddress(true);
document.body.dataset.ready = true;
