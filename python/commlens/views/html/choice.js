// What the reader has chosen: a step, a rank, the map's rows, a page of ranks and a span of time.
// It is kept as the parameters of an address, such as #step=3&rank=0&zoom=1200-3400.
const WHOLE_NUMBER = /^\d{1,12}$/;

/** Why a value can't be chosen, or null if it can. */
function refusalOf(run, name, text) {
  const number = WHOLE_NUMBER.test(text) ? Number(text) : NaN;
  const none = `There is no ${name} ${text.slice(0, 20) || "without a number"}`;
  const range = (first, last) => (first === last ? `only ${name} ${first}` : `${name}s ${first}-${last}`);
  if (name === "rank" && !(number < run.worldSize || run.byRank.has(number))) return `${none}: the job has ${range(0, run.worldSize - 1)}.`;
  if (name !== "step" || (run.map && columnOfStep(run.map, number) >= 0)) return null;
  if (!run.map) return `${none}: no steps were found.`;
  const [first, last] = [run.map.firsts[0], run.map.lasts.at(-1)];
  return first < number && number < last ? `${none} on record.` : `${none} on this page, which has ${range(first, last)}.`;
}

/** The choice that some parameters stand for, with a default for each that is missing. */
function choiceOf(run, parameters) {
  const number = (name, otherwise) => (WHOLE_NUMBER.test(parameters[name] ?? "") ? Number(parameters[name]) : otherwise);
  return {
    step: run.map ? number("step", Number(packed.firstStep ?? run.map.firsts[0])) : null,
    rank: number("rank", packed.named[0] ?? run.ranks[0].rank),
    group: ["host", "stage"].includes(parameters.group) ? parameters.group : "rank",
    page: number("page", null),
    zoom: /^\d{1,15}-\d{1,15}$/.test(parameters.zoom ?? "") ? parameters.zoom.split("-").map(Number) : null,
  };
}

function parametersOf(choice) {
  const all = { ...choice, group: choice.group === "rank" ? null : choice.group, zoom: choice.zoom?.join("-") ?? null };
  return Object.fromEntries(Object.entries(all).filter(([, value]) => value !== null));
}

const parametersIn = (address) => Object.fromEntries(new URLSearchParams(address.hash.slice(1)));

function keepInAddress(choice, replace) {
  const hash = `#${new URLSearchParams(parametersOf(choice))}`;
  try {
    if (hash !== location.hash) history[replace ? "replaceState" : "pushState"]({ chosen: true }, "", hash);
  } catch (error) {
    // In a notebook's frame the page has no address of its own, and works without one.
    if (error.name !== "SecurityError") throw error;
  }
}
