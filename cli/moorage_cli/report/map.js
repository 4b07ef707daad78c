// The inside of the map's cards: a row for each node ("host"), and a cell for each GPU.
// A large cluster has too many cells to draw at once, so a card's rows are drawn only when it is about to scroll into
// view. This file also handles the mouse and the keyboard on the map.

const CARDS_DRAWN_AT_ONCE = 12;
const map = byId("map");
const subjects = new WeakMap(); // For each cell, the host, group and GPU that it shows.
const undrawn = new Map(); // For each card body that is still empty, the function that builds its rows.
let bodies = []; // The bodies of all cards, in order.
let pinned = null; // The cell whose details stay open, because it was clicked or has the focus.

const viewportObserver = new IntersectionObserver(
  (entries) => entries.filter((entry) => entry.isIntersecting).forEach((entry) => ensureDrawn(entry.target)),
  { rootMargin: "600px" },
);

function ensureDrawn(body) {
  if (undrawn.has(body)) {
    body.append(...undrawn.get(body)());
    undrawn.delete(body);
    viewportObserver.unobserve(body);
  }
  return body;
}

function glyph(tag, gpu) {
  const cell = withShare(el(`${tag}.gpu.${gpu.state}`), gpu.used ?? 0);
  for (const part of gpu.partitions ?? []) cell.append(withShare(el("i"), part.share));
  return cell;
}

/** Gives a cell its label for screen readers, and records what it shows. The arrow keys reach it, but Tab does not. */
function registerCell(cell, label, subject) {
  cell.tabIndex = -1;
  cell.setAttribute("aria-label", escapeUnprintable(label));
  subjects.set(cell, subject);
  return cell;
}

function gpuCell(host, group, gpu) {
  const users = view.colourBy === "state" ? [] : usersOf(view.colourBy, gpu);
  const cell = users.length ? userGlyph("button", view.colourBy, users) : glyph("button", gpu);
  cell.classList.toggle("held", isHeld(gpu));
  const label = [`${host.name} ${gpu.name}: ${gpu.state}`, ...users.map(([name]) => name)].join(", ");
  return registerCell(cell, label, { host, group, gpu });
}

function hostRow({ host, highlighted }) {
  const cells = host.groups.flatMap((group) =>
    group.gpus.map((gpu) => {
      const cell = gpuCell(host, group, gpu);
      cell.classList.toggle("dim", Boolean(highlighted) && !highlighted.has(gpu));
      return cell;
    }),
  );
  const name = registerCell(el("button.name", el("bdi", host.short_name ?? host.name)), host.name, { host });
  name.classList.toggle("tainted", Boolean(host.problems || host.taints));
  const use = [host.resources?.cpu, host.resources?.memory]
    .filter(Boolean)
    .map(([requested, allocatable]) => meter(requested / allocatable));
  const mark = el(strandedOn(host) > 0 ? "span.mark.stranded" : "span.mark");
  return el(host.whole_free ? "div.host.whole" : "div.host", name, el("span.cells", cells), el("span.use", use), mark);
}

function cardBody(rows) {
  const body = el("div.rows");
  body.style.setProperty("--rows", rows.length);
  undrawn.set(body, () => rows.map(hostRow));
  bodies.push(body);
  return body;
}

function forgetCards() {
  viewportObserver.disconnect();
  undrawn.clear();
  bodies = [];
  closeDetails();
}

function startDrawingCards() {
  bodies.forEach((body, index) => (index < CARDS_DRAWN_AT_ONCE ? ensureDrawn(body) : viewportObserver.observe(body)));
  if (bodies.length) bodies[0].querySelector("button").tabIndex = 0;
}

function closeDetails() {
  pinned?.classList.remove("pinned");
  pinned = null;
  details.hidden = true;
  details.classList.remove("pinned");
}

function pin(cell) {
  closeDetails();
  // Only one cell is in the tab order at a time, so that Tab moves past the whole map (a roving tabindex).
  for (const other of map.querySelectorAll('[tabindex="0"]')) other.tabIndex = -1;
  cell.tabIndex = 0;
  cell.setAttribute("aria-describedby", details.id);
  cell.scrollIntoView({ block: "nearest" });
  pinned = cell;
  for (const element of [cell, details]) element.classList.add("pinned");
  showDetails(cell, subjects.get(cell));
}

/** The cell to which a key moves the focus: the same cell at an edge, and null for a key that does not navigate. */
function neighbour(cell, key) {
  const line = cell.closest(".host");
  const cellsOf = (host) => [...host.querySelectorAll("button")];
  const column = cellsOf(line).indexOf(cell);
  const next = (step, edge) => {
    const body = bodies[bodies.indexOf(line.parentElement) + step];
    return body && ensureDrawn(body)[edge];
  };
  const sameColumn = (host) => host && (cellsOf(host)[column] ?? cellsOf(host).at(-1));
  const moves = {
    ArrowLeft: () => cellsOf(line)[column - 1],
    ArrowRight: () => cellsOf(line)[column + 1],
    ArrowUp: () => sameColumn(line.previousElementSibling ?? next(-1, "lastElementChild")),
    ArrowDown: () => sameColumn(line.nextElementSibling ?? next(1, "firstElementChild")),
    PageUp: () => sameColumn(next(-1, "firstElementChild")),
    PageDown: () => sameColumn(next(1, "firstElementChild")),
    Home: () => ensureDrawn(bodies[0]).querySelector("button"),
    End: () => cellsOf(ensureDrawn(bodies.at(-1)).lastElementChild).at(-1),
  };
  return key in moves ? (moves[key]() ?? cell) : null;
}

const cellOf = (event) => event.target.closest?.("#map button");

map.addEventListener("focusin", (event) => cellOf(event) && pin(cellOf(event)));
map.addEventListener("keydown", (event) => {
  const target = cellOf(event) && !event.altKey && neighbour(cellOf(event), event.key);
  if (!target) return;
  event.preventDefault();
  target.focus();
});
document.addEventListener("mouseover", (event) => {
  const cell = cellOf(event);
  if (pinned) return;
  if (cell) showDetails(cell, subjects.get(cell));
  else details.hidden = true;
});
document.addEventListener("click", (event) => {
  if (cellOf(event)) pin(cellOf(event));
  else if (!event.target.closest("#details, #overview")) closeDetails();
});
// Paper has no viewport to scroll.
addEventListener("beforeprint", () => bodies.forEach(ensureDrawn));
document.addEventListener("keydown", (event) => ["Escape", "Tab"].includes(event.key) && closeDetails());
