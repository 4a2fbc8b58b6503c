// Folding, searching and sorting. A notebook can hold several reports, so each table is claimed once.
document.querySelectorAll(".stepsight [data-fold]:not([data-ready])").forEach((section) => {
  section.dataset.ready = "";
  const table = section.querySelector("table");
  if (!table) return;
  const body = table.tBodies[0], fold = Number(section.dataset.fold);
  const search = section.querySelector("input[type=search]");
  const rows = [...body.rows];
  const byTime = new Map(rows.map((row, place) => [row, place])); // A sortable table comes with the longest first.
  const names = (row) => [...row.querySelectorAll("summary, code")].map((each) => each.textContent).join(" ");
  const texts = new Map(rows.map((row) => [row, names(row).toLowerCase()]));

  const status = document.createElement("p"), toggle = document.createElement("button");
  const count = document.createElement("span");
  status.className = "status muted";
  toggle.type = "button";
  count.setAttribute("aria-live", "polite");
  status.append(toggle, count);
  table.parentElement.after(status);
  let unfolded = false;
  const linked = new Set(); // Rows that a link has led to. They show beyond the fold.

  function show() {
    const words = (search ? search.value : "").toLowerCase().split(/\s+/).filter(Boolean);
    const found = rows.filter((row) => words.every((word) => texts.get(row).includes(word)));
    const shown = new Set(found.filter((row, place) => unfolded || place < fold || linked.has(row)));
    for (const row of rows) row.hidden = !shown.has(row);
    toggle.hidden = found.length <= fold;
    toggle.textContent = unfolded ? "Show fewer" : `Show all ${found.length}`;
    count.textContent = words.length ? `${found.length} of ${rows.length} match` : "";
    status.hidden = toggle.hidden && !words.length;
  }

  function sortBy(heading) {
    const column = heading.cellIndex, before = heading.getAttribute("aria-sort");
    const ascending = before ? before === "descending" : column === 0;
    const name = (row) => row.querySelector("summary").textContent;
    const compare = column
      ? (a, b) => a.cells[column].dataset.order - b.cells[column].dataset.order
      : (a, b) => name(a).localeCompare(name(b));
    const unmeasured = (row) => row.cells[column].dataset.order === "-1";
    const direction = ascending ? 1 : -1;
    rows.sort((a, b) => unmeasured(a) - unmeasured(b) || direction * compare(a, b) || byTime.get(a) - byTime.get(b));
    for (const each of heading.parentElement.cells) each.removeAttribute("aria-sort");
    heading.setAttribute("aria-sort", ascending ? "ascending" : "descending");
    body.append(...rows);
    show();
  }

  toggle.addEventListener("click", () => {
    unfolded = !unfolded;
    linked.clear();
    show();
  });
  body.addEventListener("reveal", (event) => {
    const row = event.target.closest("tr");
    linked.add(row);
    if (search && row.hidden) search.value = "";
    show();
  });
  if (search) {
    search.hidden = false;
    search.addEventListener("input", show);
  }
  for (const heading of section.querySelectorAll("[data-sortable] th")) {
    const button = document.createElement("button");
    button.type = "button";
    button.append(...heading.childNodes);
    heading.append(button);
    heading.addEventListener("click", () => sortBy(heading));
  }
  show();
});
