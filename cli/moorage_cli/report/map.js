// The map: a card for each rack, a row for each node, a cell for each GPU. A card is drawn when it nears the window.

const ROWS_A_CARD = 32;
const DRAWN_AT_ONCE = 12;
const map = byId("map");
const subjects = new WeakMap(); // What each cell stands for.
const undrawn = new Map(); // A card's body, and the function that gives its rows.
let bodies = [];
let pinned = null;

const nearing = new IntersectionObserver(
  (entries) => entries.filter((entry) => entry.isIntersecting).forEach((entry) => drawn(entry.target)),
  { rootMargin: "600px" },
);

function drawn(body) {
  if (undrawn.has(body)) {
    body.append(...undrawn.get(body)());
    undrawn.delete(body);
    nearing.unobserve(body);
  }
  return body;
}

function glyph(tag, gpu) {
  const cell = sized(el(`${tag}.gpu.${gpu.state}`), gpu.used ?? 0);
  for (const part of gpu.parts ?? []) cell.append(sized(el("i"), part.share));
  cell.classList.toggle("held", isHeld(gpu));
  return cell;
}

function stop(cell, label, subject) {
  cell.tabIndex = -1;
  cell.setAttribute("aria-label", spelt(label));
  subjects.set(cell, subject);
  return cell;
}

function hostRow({ host, lit }) {
  const cells = host.banks.flatMap((bank) =>
    bank.gpus.map((gpu) => {
      const cell = stop(glyph("button", gpu), `${host.name} ${gpu.name}: ${gpu.state}`, { host, bank, gpu });
      cell.classList.toggle("dim", Boolean(lit) && !lit.has(gpu));
      return cell;
    }),
  );
  const name = stop(el("button.name", el("bdi", host.name)), host.name, { host });
  name.classList.toggle("tainted", Boolean(host.cordoned || host.taints));
  const use = ["cpu", "memory"].map((each) => host.resources?.[each]).map((pair) => pair && meter(pair[0] / pair[1]));
  const mark = el(strandedOn(host) > 0 ? "span.mark.stranded" : "span.mark");
  return el("div.host", name, el("span.cells", cells), el("span.use", use), mark);
}

function card(title, note, rows) {
  const counts = tally(rows.map((each) => each.host));
  const body = el("div.rows");
  body.style.setProperty("--rows", rows.length);
  undrawn.set(body, () => rows.map(hostRow));
  bodies.push(body);
  const summary = counts.total ? `${number(counts.free)} of ${number(counts.total)} free` : counted(rows.length, "node");
  const head = el("h3", el("bdi", title), el("span.faint", summary));
  return { title, summary, counts, body, element: el("section.card.rack", head, body, note && el("p.faint", note)) };
}

function rackCards(rack, rows) {
  const name = rack.name || (facts.rack_label ? "No rack" : "Nodes");
  const pieces = Math.ceil(rows.length / ROWS_A_CARD);
  return Array.from({ length: pieces }, (_, index) =>
    card(
      pieces > 1 ? `${name} (${index + 1} of ${pieces})` : name,
      index === pieces - 1 && rack.plain && `and ${counted(rack.plain, "node")} without GPUs`,
      rows.slice(index * ROWS_A_CARD, (index + 1) * ROWS_A_CARD),
    ),
  );
}

function poolCard(each) {
  const [bank] = each.host.banks;
  const made = card(bank.kind, bank.problem, [each]);
  made.element.classList.add("pool");
  return made;
}

function overviewTile({ title, summary, counts, body }) {
  const tile = el("button", stack(counts));
  tile.title = spelt(`${title}: ${summary}`);
  tile.tabIndex = -1;
  tile.addEventListener("click", () => drawn(body).querySelector("button").focus());
  return tile;
}

/** `pick` gives null for a host to leave out, else the host and the set of its GPUs to light, if not all. */
function drawMap(pick) {
  nearing.disconnect();
  undrawn.clear();
  bodies = [];
  closeDetails();
  const rowsOf = (hosts) => hosts.map(pick).filter(Boolean);
  const [byRack, poolRows] = [facts.racks.map((rack) => rowsOf(rack.hosts)), rowsOf(facts.pools)];
  const racks = facts.racks.flatMap((rack, index) => rackCards(rack, byRack[index]));
  const pools = poolRows.map(poolCard);
  const grid = (cards) => el("div.grid", cards.map((each) => each.element));
  const poolSection = pools.length > 0 && [el("h2", "Pools that belong to no one node"), grid(pools)];
  map.replaceChildren(el("div", grid(racks), poolSection, !bodies.length && el("p.empty", "Nothing to show.")));
  byId("overview").replaceChildren(...(racks.length > DRAWN_AT_ONCE ? racks.map(overviewTile) : []));
  bodies.forEach((body, index) => (index < DRAWN_AT_ONCE ? drawn(body) : nearing.observe(body)));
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
  // The whole map is one stop for the Tab key.
  for (const other of map.querySelectorAll('[tabindex="0"]')) other.tabIndex = -1;
  cell.tabIndex = 0;
  cell.setAttribute("aria-describedby", details.id);
  cell.scrollIntoView({ block: "nearest" });
  pinned = cell;
  for (const each of [cell, details]) each.classList.add("pinned");
  showDetails(cell, subjects.get(cell));
}

function neighbour(cell, key) {
  const line = cell.closest(".host");
  const stops = (host) => [...host.querySelectorAll("button")];
  const column = stops(line).indexOf(cell);
  const next = (step, edge) => {
    const body = bodies[bodies.indexOf(line.parentElement) + step];
    return body && drawn(body)[edge];
  };
  const under = (host) => host && (stops(host)[column] ?? stops(host).at(-1));
  const moves = {
    ArrowLeft: () => stops(line)[column - 1],
    ArrowRight: () => stops(line)[column + 1],
    ArrowUp: () => under(line.previousElementSibling ?? next(-1, "lastElementChild")),
    ArrowDown: () => under(line.nextElementSibling ?? next(1, "firstElementChild")),
    PageUp: () => under(next(-1, "firstElementChild")),
    PageDown: () => under(next(1, "firstElementChild")),
    Home: () => drawn(bodies[0]).querySelector("button"),
    End: () => stops(drawn(bodies.at(-1)).lastElementChild).at(-1),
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
