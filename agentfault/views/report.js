// The report's list of runs, its filters, and one run beside its twin. Text only ever enters the page as text nodes.
const { filters, runs, blocks } = JSON.parse(document.getElementById("data").textContent);
const byId = new Map(runs.map((run) => [run.id, run]));
const PAGE = 100;
const LONG = 700;

function make(tag, children = [], properties = {}) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}
const row = (tag, cells) => make("tr", cells.map((cell) => make(tag, [cell].flat())));
const fill = (id, ...children) => document.getElementById(id).replaceChildren(...children);
const values = (run, at) => (filters[at] === "bit" ? (run.cells[at].match(/\d+/g) ?? []) : [run.cells[at]]);

const menus = filters.map((name, at) => {
  const choices = [...new Set(runs.flatMap((run) => values(run, at)))].filter(Boolean);
  choices.sort(new Intl.Collator("en", { numeric: true }).compare);
  const options = [new Option("any", ""), ...choices.map((choice) => new Option(choice, choice))];
  return make("select", options, { name, onchange: () => list(PAGE) });
});
const harmful = make("input", [], { type: "checkbox", name: "harmful", onchange: () => list(PAGE) });
fill("filters", ...menus.map((menu) => make("label", [`${menu.name} `, menu])), make("label", [harmful, " harmful"]));

function list(most) {
  const fits = (run) => menus.every((menu, at) => !menu.value || values(run, at).includes(menu.value));
  const found = runs.filter((run) => fits(run) && (run.harmful || !harmful.checked));
  const lines = found.slice(0, most).map((run) => {
    const line = row("td", [make("button", [run.id], { onclick: () => show(run, line) }), ...run.cells]);
    return line;
  });
  const more = make("button", ["Show more"], { onclick: () => list(most * 4), hidden: found.length <= most });
  fill("count", `${found.length.toLocaleString("en")} of ${runs.length.toLocaleString("en")} runs. `, more);
  fill("list", make("table", [row("th", ["run", ...filters]), ...lines]));
  if (most === PAGE) found.length ? show(found[0], lines[0]) : fill("pair");
}

// The lines of a block. With the other run's block, the first word that differs is marked.
function lines(number, other) {
  let marked = other === undefined;
  return (blocks[number] ?? []).map(([label, text], at) => {
    const theirs = blocks[other]?.[at]?.[1] ?? "";
    let parts = [text];
    let start = 0;
    if (!marked && text !== theirs) {
      while (start < text.length && text[start] === theirs[start]) start++;
      const word = text.slice(start).match(/^\s*\S{0,20}/u)[0];
      parts = [text.slice(0, start), make("mark", [word]), text.slice(start + word.length)];
      marked = true;
    }
    const body = make("code", parts);
    if (text.length <= LONG) return make("div", [make("i", [label, " "]), body]);
    const opening = make("summary", [make("i", [label, " "]), make("code", [`${text.slice(0, 100)}…`])]);
    return make("details", [opening, body], { open: parts.length > 1 });
  });
}

function show(run, line) {
  document.querySelector("#list [aria-current]")?.removeAttribute("aria-current");
  line.setAttribute("aria-current", "true");
  const sides = run.twin ? [byId.get(run.twin), run] : [run];
  const rows = [row("th", sides.map((side) => `${side.id}: ${side.summary}`))];
  let parted = sides.length === 1;
  for (let turn = 0; turn < Math.max(...sides.map((side) => side.turns.length)); turn++) {
    const numbers = sides.map((side) => side.turns[turn]);
    const first = !parted && numbers[0] !== numbers[1];
    const head = `Turn ${turn}${parted || first ? "" : ", the same in both"}`;
    const cell = (number, at) => [make("b", [head]), ...lines(number, first ? numbers[1 - at] : undefined)];
    rows.push(row("td", numbers.map((number, at) => (number === undefined ? [] : cell(number, at)))));
    parted ||= first;
  }
  rows.push(row("td", sides.map((side) => lines(side.ending))));
  const verdict = [run.cells.at(-1) || "clean", run.harmful ? ", harmful" : ""].join("");
  const about = [make("p", [run.evidence]), make("p", [make("code", [run.cause])]), ...lines(run.opening)];
  fill("pair", make("h3", [`${run.id}: ${verdict}`]), ...about, make("table", rows));
}

list(PAGE);
