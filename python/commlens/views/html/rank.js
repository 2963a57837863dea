// One rank, beside a typical one.
const STATES = { running: "was running", stopped: "was stopped", exited: "has exited", killed: "was killed", saved: "is known from a copy, trace or dump" };

function timeBars(run, rank) {
  if (rank.work_s === null) return [html("p", { class: "note" }, "Its steps could not be judged, so where their time went isn't known.")];
  const bars = [[`Rank ${rank.rank}`, rank.work_s], ["The median of peer ranks", rank.like_work_s], ["The median of all ranks", rank.all_work_s]];
  const shown = bars.filter(([, work], at) => work !== null && (at !== 1 || work !== rank.all_work_s));
  const part = (seconds, name) => html("span", { style: `width: ${(100 * seconds) / run.meanStep}%; background: var(--${name})` });
  const rows = shown.flatMap(([name, work]) => {
    const blocked = Math.max(run.meanStep - work, 0);
    const bar = html("div", { class: "bar" }, part(work, "unsplit"), part(blocked, "wait"));
    return [html("span", {}, name), html("div", {}, bar, `${timeText(work)} computing, ${timeText(blocked)} blocked`)];
  });
  return [
    html("h3", {}, `Where a mean step of ${timeText(run.meanStep)} goes${run.hasIdleTime ? ", without idle time" : ""}`),
    html("div", { class: "legend" }, swatch("var(--unsplit)", "computing: all that it does between ops"), swatch("var(--wait)", "blocked in ops, by other ranks or by transfers")),
    html("div", { class: "bars" }, rows),
  ];
}

function drawRank(run, choice) {
  const rank = run.byRank.get(choice.rank);
  $("#rank h2").textContent = `Rank ${choice.rank}`;
  if (!rank) {
    $("#rank .about").replaceChildren(html("p", { class: "warning" }, "There is no record of this rank, so nothing is known of it."));
    return;
  }
  const facts = [rank.host && `Host: ${rank.host}.`, rank.pid !== null && `Process id: ${rank.pid}.`, rank.device && `Device: ${rank.device}.`, run.staged && rank.stage !== null && `Pipeline stage: ${rank.stage}.`];
  const groups = (run.groups.get(rank.rank) ?? []).map((each) => `${each.group} (${each.members ?? `${each.group_size ?? "?"} ranks`})`);
  const ops = run.ops.get(rank.rank) ?? [];
  const times = ["duration", "wait", "transfer"].flatMap((name) => {
    const text = (key) => (each) => timeText(each[key], each.upper_bound && name === "duration");
    return [
      [name, packed.meanings[name], text(`${name}_s`)],
      [`typical ${name}`, "the median over the ranks that run this op", text(`typical_${name}_s`)],
    ];
  });
  const columns = [
    ["op", packed.meanings.op, (each) => each.op],
    ["group", packed.meanings.group, (each) => each.group],
    ["line", packed.meanings.line, (each) => each.where],
    ["count", "how often this rank ran it", (each) => each.count.toLocaleString("en")],
    ...times,
  ];
  $("#rank .about").replaceChildren(
    html("p", {}, [...facts, `It ${STATES[rank.state]}.`].filter(Boolean).join(" ")),
    html("p", {}, groups.length ? `Its groups: ${groups.join("; ")}.` : ""),
    ...timeBars(run, rank),
    html("h3", {}, !ops.length ? "None of its ops is on record." : ops.length < ops[0].rows ? `The ${ops.length} costliest of its ${ops[0].rows} ops` : "Its ops"),
    ...(ops.length ? [html("p", { class: "note" }, "A rank that waits less than is typical is one that the others wait for."), ...tableOf(ops, columns, 3)] : []),
  );
}
