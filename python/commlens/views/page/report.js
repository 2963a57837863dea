for (const [name, chart] of Object.entries(JSON.parse(document.getElementById("charts").textContent))) {
  if (chart) {
    const layout = {
      height: 280,
      margin: { l: 50, r: 10, t: 30, b: 40 },
      font: { family: "system-ui, sans-serif" },
      showlegend: false,
      legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" },
      hovermode: "closest",
      ...chart.layout,
    };
    Plotly.newPlot(name, chart.data, layout, { responsive: true, displaylogo: false });
  }
}

for (const table of document.querySelectorAll("table")) {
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
