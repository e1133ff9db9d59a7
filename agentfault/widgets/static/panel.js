// HTML whose buttons report their `data-act` to Python. Focus survives a redraw, and arrows move within a table.
const MOVES = { ArrowLeft: [0, -1], ArrowRight: [0, 1], ArrowUp: [-1, 0], ArrowDown: [1, 0] };

// Otherwise JupyterLab takes Enter, the arrows and the letters for its own commands.
document.addEventListener("focusin", ({ target }) => {
  if (target.closest?.(".af")) target.dataset.lmSuppressShortcuts = "";
});

// Escape leaves a widget for its cell, as it leaves an editor.
document.addEventListener("keydown", ({ key, target }) => {
  if (key == "Escape" && target.closest?.(".af")) target.closest(".jp-Cell")?.focus();
});

async function render({ model, el }) {
  const feed = await model.widget_manager.get_model(model.get("feed").replace("IPY_MODEL_", ""));
  function draw() {
    const focused = el.contains(document.activeElement) && document.activeElement.dataset.act;
    const revealed = el.querySelector("[data-reveal]")?.dataset.reveal;
    el.innerHTML = feed.get("value");
    if (el.querySelector("[data-reveal]")?.dataset.reveal != revealed) el.scrollIntoView({ block: "nearest" });
    if (focused) el.querySelector(`[data-act="${CSS.escape(focused)}"]`)?.focus({ preventScroll: true });
  }
  el.addEventListener("click", (event) => {
    const button = event.target.closest("button[data-act]");
    if (button) model.send(JSON.parse(button.dataset.act));
  });
  el.addEventListener("keydown", (event) => {
    const cell = event.target.closest("td");
    if (!(event.key in MOVES) || !cell) return;
    const [down, right] = MOVES[event.key];
    const rows = cell.closest("table").rows;
    let [row, column] = [cell.parentElement.rowIndex, cell.cellIndex];
    let next;
    do next = rows[(row += down)]?.cells[(column += right)];
    while (next && !next.querySelector("button"));
    next?.querySelector("button").focus();
    event.preventDefault();
  });
  feed.on("change:value", draw);
  draw();
  return () => feed.off("change:value", draw);
}

export default { render };
