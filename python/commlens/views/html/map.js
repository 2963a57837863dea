// The map of ranks by steps. Where several cells fall on one pixel, the worst of them is drawn.
const BARS_HEIGHT = 56;

/** Each row has a name and its processes. Ranks without a record get rows that have none. */
function mapRows(run, group) {
  if (group === "rank") {
    return Array.from({ length: run.worldSize }, (_, rank) => ({
      name: String(rank),
      rank,
      members: run.byRank.has(rank) ? [run.byRank.get(rank)] : [],
    }));
  }
  const groups = [...groupBy(run.ranks, (each) => each[group])];
  if (group === "stage") groups.sort(([a], [b]) => (a ?? Infinity) - (b ?? Infinity));
  const rows = groups.map(([key, members]) => ({ name: String(key ?? "unknown"), members }));
  return run.ranks.length < run.worldSize ? [...rows, { name: "no record", members: [] }] : rows;
}

/** Cuts `count` things into at most `room` stretches. */
function stretchesOf(count, room) {
  const parts = Math.max(Math.min(count, Math.floor(room)), 1);
  return Array.from({ length: parts }, (_, at) => [at, at + 1].map((each) => Math.floor((each * count) / parts)));
}

const columnOfStep = (map, step) => map.firsts.findIndex((first, at) => first <= step && step <= map.lasts[at]);

/** A step's length in seconds, or null if the map doesn't have it. */
function lengthOf(map, step) {
  const at = map ? columnOfStep(map, step) : -1;
  return at >= 0 && map.longest[at] === step ? map.step[at] : null;
}

/** Names a column's steps, and says how long they took. `excess` is a rank's extra compute in them. */
function stepsText(map, at, excess) {
  const [first, last, length] = [map.firsts[at], map.lasts[at], map.step[at]];
  const steps = first === last ? `step ${first}` : `steps ${first}-${last}`;
  if (map.unfinished.includes(at)) return `${steps}, ${first === last ? "which" : "of which one"} never finished`;
  if (length === null) return `${steps}, whose length isn't known`;
  // A rank that is late after its last op of a step makes the others' next step longer.
  const here = excess > length ? ", and longer on this rank" : "";
  return `${steps}, ${first === last ? "which" : "of which the longest"} took ${timeText(length)}${here}`;
}

function drawMap(run, choice) {
  const { map } = run;
  const plot = $("#map .plot");
  const rows = mapRows(run, choice.group);
  const left = choice.group === "rank" ? 62 : 96;
  const box = { left, top: BARS_HEIGHT + 14, width: plot.clientWidth - left - 12, height: clamp(20 * rows.length, 40, 400) };
  const across = stretchesOf(map.firsts.length, box.width / 2);
  const down = stretchesOf(rows.length, box.height / 3);
  const bottom = box.top + box.height;
  const xOf = (column) => left + (column * box.width) / across.length;
  const yOf = (row) => box.top + (row * box.height) / down.length;

  const worstIn = (column, row) => {
    const some = rows.slice(...down[row]);
    let worst = { value: undefined, rank: some[0].rank, at: across[column][0], row: some[0] };
    for (const each of some) {
      for (const member of each.members) {
        for (let at = across[column][0]; at < across[column][1]; at++) {
          const value = map.excess[member.slot][at];
          if (worst.value === undefined || (value ?? -1) > (worst.value ?? -1)) worst = { value, rank: member.rank, at, row: each };
        }
      }
    }
    return worst;
  };
  // Scaled to a tenth of a step at least, or jitter alone would be drawn at full strength.
  const most = largest(map.excess.map((each) => largest(each)), 0.1 * (run.meanStep ?? 0));
  const cells = down.map((_, row) => across.map((_, column) => worstIn(column, row).value));
  const canvas = heatMap(box, across.length, down.length, (column, row) => cells[row][column] && cells[row][column] / most, "wait");

  const lengths = across.map((each) => largest(map.step.slice(...each)));
  const longest = largest(lengths);
  const thickness = Math.max(box.width / across.length - (across.length < 150 ? 1 : 0), 1);
  const bar = (column, share) => `M${xOf(column)} ${BARS_HEIGHT + 8} v${-BARS_HEIGHT * share} h${thickness} V${BARS_HEIGHT + 8}z`;
  const bars = lengths.map((length, column) => bar(column, length / (longest || 1)));
  const unfinished = map.unfinished.map((at) => bar(across.findIndex(([, end]) => at < end), 1));
  const columnOf = (step) => across.findIndex(([first, end]) => map.firsts[first] <= step && step <= map.lasts[end - 1]);
  const stepTicks = ticksOf(map.firsts[0], map.lasts.at(-1), box.width / 70, 1).values.filter((step) => columnOf(step) >= 0);
  const chosenRow = down.findIndex((each) => rows.slice(...each).some((row) => row.rank === choice.rank || row.members.some((one) => one.rank === choice.rank)));
  const chosenColumn = columnOf(choice.step);
  const nameOf = (row) => (choice.group === "rank" && row === chosenRow ? String(choice.rank) : rows[down[row][0]].name);
  const every = Math.ceil((16 * down.length) / box.height) * (down.length > 25 ? 2 : 1);
  const named = down.map((_, row) => row).filter((row) => row === chosenRow || (row % every === 0 && (chosenRow < 0 || Math.abs(yOf(row) - yOf(chosenRow)) > 13)));
  const outline = (x, y, width, height) => svg("rect", { class: "mark", x, y, width, height });
  const overlay = svg("svg", { width: plot.clientWidth, height: bottom + 34 },
    svg("path", { d: bars.join(""), fill: "var(--transfer)" }),
    svg("path", { d: unfinished.join(""), fill: "var(--open)" }),
    label(left - 6, 16, timeText(longest || null), "end"),
    label(left - 6, BARS_HEIGHT + 8, "0", "end"),
    stepTicks.map((step) => label(xOf(columnOf(step) + 0.5), bottom + 15, String(step), "middle", "step-tick")),
    label(left + box.width / 2, bottom + 31, "step"),
    label(0, bottom + 15, choice.group, "start"),
    named.map((row) => label(left - 6, yOf(row + 0.5) + 4, nameOf(row).slice(-13), "end", row === chosenRow ? "chosen" : "")),
    chosenColumn >= 0 && outline(xOf(chosenColumn) - 1, 4, box.width / across.length + 2, bottom - 3),
    chosenRow >= 0 && outline(left - 1, yOf(chosenRow) - 1, box.width + 2, box.height / down.length + 2),
  );
  plot.replaceChildren(canvas, overlay);

  $("#map .legend").replaceChildren(...[
    most > 0 && swatch("var(--calm)", "no more compute than peer ranks"),
    most > 0 && swatch("var(--wait)", `${timeText(most)} more in that step`),
    unfinished.length > 0 && swatch("var(--open)", "a step that never finished"),
    cells.flat().includes(null) && swatch("var(--unjudged)", "not judged: warm-up, unfinished, or not comparable"),
    run.ranks.length < run.worldSize && swatch(HATCHED, "no record"),
  ].filter(Boolean));
  const merged = across.length < map.firsts.length || map.firsts[0] < map.lasts[0] || down.length < rows.length || choice.group !== "rank";
  $("#map .merged").textContent = merged ? "A cell stands for several steps or ranks here, and shows the worst." : "";

  const describe = ({ value, rank, at }) => {
    const host = run.byRank.get(rank)?.host;
    const what = value === undefined ? "no record" : value === null ? "not judged" : value ? `${timeText(value)} more compute than peer ranks` : "no more compute than peer ranks";
    return `${rank === undefined ? "Some ranks" : `Rank ${rank}`}${host ? ` on ${host}` : ""} in ${stepsText(map, at, value)}: ${what}.`;
  };
  const pointed = (event) => {
    const [x, y] = within(overlay, event);
    const column = clamp(Math.floor(((x - left) / box.width) * across.length), 0, across.length - 1);
    const row = clamp(Math.floor(((y - box.top) / box.height) * down.length), 0, down.length - 1);
    return worstIn(column, y < box.top && chosenRow >= 0 ? chosenRow : row);
  };
  const readout = $("#map .readout");
  const describeChoice = () => {
    const at = columnOfStep(map, choice.step);
    const process = run.byRank.get(choice.rank);
    readout.textContent = at < 0 ? "" : describe({ value: process && map.excess[process.slot][at], rank: choice.rank, at });
  };
  describeChoice();
  overlay.onpointermove = (event) => (readout.textContent = describe(pointed(event)));
  overlay.onpointerleave = describeChoice;
  overlay.onclick = (event) => {
    const { rank, at } = pointed(event);
    choose({ step: map.longest[at], rank: rank ?? choice.rank });
  };
  plot.onkeydown = (event) => {
    const move = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] }[event.key];
    if (!move) return;
    event.preventDefault();
    const inRow = rows.findIndex((row) => row.members.some((one) => one.rank === choice.rank));
    const next = choice.group === "rank" ? rows[choice.rank + move[1]]?.rank : rows[inRow + move[1]]?.members[0]?.rank;
    // A profile of several cycles has gaps between its steps.
    const beyond = (move[0] > 0 ? map.firsts : map.lasts)[columnOfStep(map, choice.step) + move[0]] ?? choice.step;
    const step = columnOfStep(map, choice.step + move[0]) < 0 ? beyond : choice.step + move[0];
    choose({ step, rank: move[1] ? next ?? choice.rank : choice.rank }, { replace: true });
  };
}
