// The report's map: a card for each rack, a row for each node ("host"), and a cell for each GPU.
// A large cluster has too many cells to draw at once, so a card's rows are drawn only when it is about to scroll into
// view. This file also handles the mouse and the keyboard on the map.

const ROWS_PER_CARD = 32;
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
  cell.classList.toggle("held", isHeld(gpu));
  return cell;
}

/** Gives a cell its label for screen readers, and records what it shows. The arrow keys reach it, but Tab does not. */
function registerCell(cell, label, subject) {
  cell.tabIndex = -1;
  cell.setAttribute("aria-label", escapeUnprintable(label));
  subjects.set(cell, subject);
  return cell;
}

function hostRow({ host, highlighted }) {
  const cells = host.groups.flatMap((group) =>
    group.gpus.map((gpu) => {
      const cell = registerCell(glyph("button", gpu), `${host.name} ${gpu.name}: ${gpu.state}`, { host, group, gpu });
      cell.classList.toggle("dim", Boolean(highlighted) && !highlighted.has(gpu));
      return cell;
    }),
  );
  const name = registerCell(el("button.name", el("bdi", host.name)), host.name, { host });
  name.classList.toggle("tainted", Boolean(host.problems || host.taints));
  const use = [host.resources?.cpu, host.resources?.memory]
    .filter(Boolean)
    .map(([requested, allocatable]) => meter(requested / allocatable));
  const mark = el(strandedOn(host) > 0 ? "span.mark.stranded" : "span.mark");
  return el("div.host", name, el("span.cells", cells), el("span.use", use), mark);
}

function card(title, note, rows) {
  const counts = countGpus(rows.map(({ host }) => host));
  const body = el("div.rows");
  body.style.setProperty("--rows", rows.length);
  undrawn.set(body, () => rows.map(hostRow));
  bodies.push(body);
  const summary = counts.total
    ? `${number(counts.free)} of ${number(counts.total)} free`
    : pluralize(rows.length, "node");
  const head = el("h3", el("bdi", title), el("span.faint", summary));
  return { title, summary, counts, body, element: el("section.card.rack", head, body, note && el("p.faint", note)) };
}

/** A large rack is split over several cards. */
function rackCards(rack, rows) {
  const name = rack.name || (facts.rack_label ? "No rack" : "Nodes");
  const pieces = Math.ceil(rows.length / ROWS_PER_CARD);
  const note = rack.nodes_without_gpus && `and ${pluralize(rack.nodes_without_gpus, "node")} without GPUs`;
  return Array.from({ length: pieces }, (_, index) =>
    card(
      pieces > 1 ? `${name} (${index + 1} of ${pieces})` : name,
      index === pieces - 1 && note,
      rows.slice(index * ROWS_PER_CARD, (index + 1) * ROWS_PER_CARD),
    ),
  );
}

function poolCard(poolRow) {
  const [group] = poolRow.host.groups;
  const made = card(group.kind, group.problem, [poolRow]);
  made.element.classList.add("pool");
  return made;
}

function overviewTile({ title, summary, counts, body }) {
  const tile = el("button", stateBar(counts));
  tile.title = escapeUnprintable(`${title}: ${summary}`);
  tile.tabIndex = -1;
  tile.addEventListener("click", () => ensureDrawn(body).querySelector("button").focus());
  return tile;
}

/**
 * Redraws the map, and returns the rows of its racks. `pick(host)` returns null to hide the host, or else
 * `{ host, highlighted }`, where `highlighted` is the set of GPUs that match. Without that set, all of them match.
 */
function drawMap(pick) {
  viewportObserver.disconnect();
  undrawn.clear();
  bodies = [];
  closeDetails();
  const rowsOf = (hosts) => hosts.map(pick).filter(Boolean);
  const [byRack, poolRows] = [facts.racks.map((rack) => rowsOf(rack.hosts)), rowsOf(facts.pools)];
  const racks = facts.racks.flatMap((rack, index) => rackCards(rack, byRack[index]));
  const pools = poolRows.map(poolCard);
  const grid = (cards) => el("div.grid", cards.map(({ element }) => element));
  const poolSection = pools.length > 0 && [el("h2", "Pools that belong to no one node"), grid(pools)];
  map.replaceChildren(el("div", grid(racks), poolSection, !bodies.length && el("p.empty", "Nothing to show.")));
  byId("overview").replaceChildren(...(racks.length > CARDS_DRAWN_AT_ONCE ? racks.map(overviewTile) : []));
  bodies.forEach((body, index) => (index < CARDS_DRAWN_AT_ONCE ? ensureDrawn(body) : viewportObserver.observe(body)));
  if (bodies.length) bodies[0].querySelector("button").tabIndex = 0;
  return byRack.flat();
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
document.addEventListener("keydown", (event) => ["Escape", "Tab"].includes(event.key) && closeDetails());
