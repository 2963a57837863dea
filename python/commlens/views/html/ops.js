// The ops of one step: where they lie, and how they are put into words.
// Times are microseconds from the start of the timeline.
const PARTS = {
  wait: "waiting for another rank",
  queue: "queued behind another op",
  transfer: "transfer",
  unsplit: "in flight; its parts aren't known",
  open: "not ended when its rank was last seen",
  unstarted: "launched, and not seen to start",
  failed: "failed",
};
const endOf = (event) => event.start + (event.duration ?? 0);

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
      ends[event.lane] = endOf(event);
    }
    ranks.set(rank, { rank, events, aligned, lanes: ends.length, end: largest(ends) });
  }
  // Without the others' clocks the first aligned op may lie anywhere.
  const aligned = [...ranks.values()].filter((each) => each.aligned);
  const origin = aligned.length < ranks.size ? smallest(aligned.map((each) => each.events[0].start)) : 0;
  for (const each of aligned) {
    each.end -= origin;
    for (const event of each.events) event.start -= origin;
  }
  const path = aligned.length < ranks.size ? null : step.path;
  return {
    ...step,
    byRank: ranks,
    path,
    whole: largest([...ranks.values()].map((each) => each.end), path?.at(-1)[2] || 1),
    marked: [...ranks.values()].flatMap((row) => row.events.filter((each) => each.finding !== null)).sort((a, b) => a.mention - b.mention),
  };
}

/** The pieces of an op's bar, each with its key in `PARTS`, its start and its end. */
function partsOf(event) {
  const { start, wait, queue } = event;
  const [met, end] = [start + (wait ?? 0), endOf(event)];
  if (event.status !== "ok") return [[event.status === "failed" ? "failed" : event.started ? "open" : "unstarted", start, end]];
  const rest = event.split ? [["queue", met, met + queue], ["transfer", met + queue, end]] : [["unsplit", met, end]];
  return [["wait", start, met], ...rest].filter(([part, from, to]) => to > from || part === "transfer" || part === "unsplit");
}

const micro = (us, bound) => timeText(us === null ? null : us / 1e6, bound);
const peerText = (event) => (event.peer === null ? "" : ` ${event.op === "send" ? "to" : "from"} rank ${event.peer}`);
const numberedText = (event) => `${event.op}${event.seq === null ? "" : ` #${event.seq}`}`;
const opText = (event) => `${numberedText(event)}${peerText(event)}`;
const placeText = (event) => `${opText(event)} on ${event.group ?? "an unknown group"}`;
const transferOf = (event) => (event.split ? Math.max(event.duration - event.wait - event.queue, 0) : null);
const durationText = (event) => (event.status === "pending" && event.duration !== null ? ">=" : "") + micro(event.duration, event.bound && event.status === "ok");

function outcomeText(event) {
  const after = event.duration === null ? "" : ` after ${micro(event.duration)}`;
  if (event.status === "failed") return `failed${after}`;
  if (event.status === "pending") return `${event.started ? "had not ended" : "was not seen to start"}${after}`;
  return event.duration === null ? "has no known end" : `took ${durationText(event)}`;
}

/** What a bar may say, the longest first. An op that is unfinished or that a finding names has its number. */
function labelsOf(event) {
  if (event.finding !== null) return [`${placeText(event)} ${outcomeText(event)}`, opText(event), numberedText(event)];
  const name = event.status === "ok" ? `${event.op}${peerText(event)}` : opText(event);
  return [`${name} on ${event.group ?? "an unknown group"}, ${durationText(event)}`, `${name}, ${durationText(event)}`, name, event.op];
}

/** The lines that are shown beside the pointer. */
function linesOf(event) {
  const awaited = event.peer ?? event.late;
  return [
    placeText(event),
    [`Rank ${event.rank}`, event.bytes !== null && sizeText(event.bytes), event.where && `at ${event.where}`].filter(Boolean).join(", "),
    `It ${event.started ? "began" : "was launched"} at ${micro(event.start)}, and ${outcomeText(event)}.`,
    event.wait > 0 && `${micro(event.wait)} waiting for ${awaited === null ? "another rank" : `rank ${awaited}`}`,
    event.split && event.queue > 0 && `${micro(event.queue)} queued behind another op`,
    event.split && `${micro(transferOf(event))} in transfer`,
    event.bound && event.status === "ok" && "Its end was only seen later, as when its caller came to wait.",
  ].filter(Boolean);
}
