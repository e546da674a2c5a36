const words = new Intl.Collator("en", { numeric: true });
// "≥ 1024" sorts as 1024.
const bare = (cell) => cell.textContent.replace(/^[<>≤≥ ]+/, "");

function sortBy(heading) {
  const was = heading.getAttribute("aria-sort");
  const order = was ? (was === "ascending" ? "descending" : "ascending") : heading.dataset.first || "ascending";
  for (const other of heading.parentNode.cells) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", order);

  // Numbers, then text, then absent values, whichever way the column runs.
  const tier = (cell) => ("value" in cell.dataset ? 0 : cell.classList.contains("absent") ? 2 : 1);
  const body = heading.closest("table").tBodies[0];
  const rows = [...body.rows].sort((first, second) => {
    const [a, b] = [first, second].map((row) => row.cells[heading.cellIndex]);
    const rising = tier(a) ? words.compare(bare(a), bare(b)) : a.dataset.value - b.dataset.value;
    return tier(a) - tier(b) || (order === "ascending" ? rising : -rising);
  });
  body.append(...rows);
}

function pickOut(button) {
  button.setAttribute("aria-pressed", button.getAttribute("aria-pressed") !== "true");
  const figure = button.closest("figure");
  const picked = [...figure.querySelectorAll("[aria-pressed=true]")].map((one) => one.dataset.series);
  for (const part of figure.querySelectorAll("[data-series]")) {
    part.classList.toggle("dim", picked.length > 0 && !picked.includes(part.dataset.series));
  }
}

document.addEventListener("click", ({ target }) => {
  if (target.closest("thead th")) sortBy(target.closest("th"));
  if (target.closest(".legend button")) pickOut(target.closest("button"));
});
