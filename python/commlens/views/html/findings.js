// The arrows of who waits for whom, and the sorting of tables.
function drawWaits() {
  for (const list of document.querySelectorAll(".waits")) {
    list.querySelector("svg")?.remove();
    const boxes = [...list.children];
    const arrows = boxes.flatMap((box, from) =>
      box.dataset.waitsFor.split(" ").filter(Boolean).map((to) => {
        const [start, end] = [box, boxes[to]].map((each, at) => each.offsetTop + each.offsetHeight * (at ? 0.35 : 0.7));
        const reach = Math.max(26 - 12 * Math.abs(to - from) - 18 * (to < from), -14);
        const d = `M56 ${start} C${reach} ${start} ${reach} ${end} 55 ${end} m-8 -5 l8 5 l-8 5`;
        return svg("path", { d });
      }),
    );
    list.append(svg("svg", { width: 56, height: list.offsetHeight, "aria-hidden": true }, arrows));
  }
}

function makeSortable(table) {
  const body = table.tBodies[0];
  const heads = [...table.tHead.rows[0].cells];
  heads.forEach((head, column) => {
    const cells = [...body.rows].map((row) => row.cells[column]);
    const figures = cells.some((cell) => "figure" in cell.dataset);
    for (const cell of [head, ...cells]) cell.classList.toggle("figures", figures);
    head.addEventListener("click", () => {
      const descending = head.ariaSort ? head.ariaSort === "ascending" : figures;
      for (const other of heads) other.ariaSort = null;
      head.ariaSort = descending ? "descending" : "ascending";
      const figure = (cell) => Number(cell.dataset.figure ?? -1);
      const order = (a, b) => (figures ? figure(a) - figure(b) : a.textContent.localeCompare(b.textContent));
      cells.sort((a, b) => (descending ? order(b, a) : order(a, b)));
      body.append(...cells.map((cell) => cell.parentNode));
    });
  });
}
