// Lays out the map: a card for each rack, inside a frame for each wider domain, and an overview of a large cluster.
// A "rack" is a domain of the narrowest level, whatever that is called. map.js draws the rows of the cards.

const ROWS_PER_CARD = 32;
const hostsIn = (racks) => racks.flatMap((rack) => rack.hosts);
const wholeFree = (hosts) => hosts.filter((host) => host.whole_free).length;
const levelName = (depth) => facts.levels[depth].split("/").at(-1);
const pathOf = (rack) => [...(rack.parents ?? []), rack.name];
const domainName = (name, depth) => name || (facts.levels.length ? `No ${levelName(depth)}` : "Nodes");

/** Groups racks by their domain of one level. The same name under two wider domains is two domains. */
const domainsOf = (racks, depth) =>
  [...Map.groupBy(racks, (rack) => JSON.stringify(pathOf(rack).slice(0, depth + 1))).values()];

function freeText(hosts) {
  const { total, free } = countGpus(hosts);
  return total ? `${number(free)} of ${number(total)} free` : pluralize(hosts.length, "node");
}

function heading(tag, title, hosts, level) {
  const whole = wholeFree(hosts);
  const badge = el(whole ? "span.badge.good" : "span.faint", whole ? pluralize(whole, "whole node") : "no whole node");
  const areGpuNodes = hosts[0].resources && hosts[0].groups[0];
  const summary = el("span.summary", el("span.faint", freeText(hosts)), areGpuNodes && badge);
  return el(tag, el("span", el("bdi", title), level && el("span.faint", ` ${level}`)), summary);
}

/** `hosts` are all that the card stands for, and `rows` those that it shows. */
function card(title, hosts, rows, note) {
  const body = cardBody(rows);
  const element = el("section.card.rack", heading("h3", title, hosts), body, note && el("p.faint", note));
  return { element, tiles: [{ title, hosts, body }] };
}

function frame(title, hosts, level, parts) {
  const element = el("section.domain", heading("h2", title, hosts, level), grid(parts));
  const tiles = parts.flatMap((part) => part.tiles);
  element.style.setProperty("--cards", tiles.length);
  return { element, tiles, title };
}

const grid = (parts) => el(parts.some((part) => part.title) ? "div.frames" : "div.grid", parts.map((p) => p.element));

/** A large rack is split over several cards. */
function rackParts(rack, rows) {
  const name = domainName(rack.name, facts.levels.length - 1);
  const note = rack.nodes_without_gpus && `and ${pluralize(rack.nodes_without_gpus, "node")} without GPUs`;
  if (rows.length <= ROWS_PER_CARD) return rows.length ? [card(name, rack.hosts, rows, note)] : [];
  const count = Math.ceil(rows.length / ROWS_PER_CARD);
  const cards = Array.from({ length: count }, (_, index) => {
    const some = rows.slice(index * ROWS_PER_CARD, (index + 1) * ROWS_PER_CARD);
    return card(`${name} (${index + 1} of ${count})`, some.map(({ host }) => host), some, index === count - 1 && note);
  });
  return [frame(name, rack.hosts, "", cards)];
}

function domainParts(racks, depth, rowsOf) {
  if (depth >= facts.levels.length - 1) return racks.flatMap((rack) => rackParts(rack, rowsOf.get(rack)));
  return domainsOf(racks, depth).flatMap((members) => {
    const name = members[0].parents[depth];
    const parts = domainParts(members, depth + 1, rowsOf);
    const level = name && !name.includes(levelName(depth)) && levelName(depth);
    return parts.length ? [frame(domainName(name, depth), hostsIn(members), level, parts)] : [];
  });
}

function poolCard(row) {
  const [group] = row.host.groups;
  const made = card(group.kind, [row.host], [row], group.problem);
  made.element.classList.add("pool");
  return made;
}

function overviewTile({ title, hosts, body }) {
  const whole = wholeFree(hosts);
  const bar = view.colourBy === "state" ? stateBar(countGpus(hosts)) : userBar(view.colourBy, hosts.flatMap(gpusOf));
  const tile = el("button", bar, el("small", whole ? number(whole) : "·"));
  tile.title = escapeUnprintable(`${title}: ${freeText(hosts)}, ${pluralize(whole, "whole node")}`);
  tile.tabIndex = -1;
  tile.addEventListener("click", () => ensureDrawn(body).querySelector("button").focus());
  return tile;
}

function drawOverview(parts) {
  const isLarge = sum(parts.map((part) => part.tiles.length)) > CARDS_DRAWN_AT_ONCE;
  const tilesOf = ({ title, tiles }) => {
    return title ? el("div", el("bdi.faint", title), el("div", tiles.map(overviewTile))) : overviewTile(tiles[0]);
  };
  const note = el("p.faint", "Each tile is a card of the map, with its whole free nodes below. Click one to go there.");
  byId("overview").replaceChildren(...(isLarge ? [note, ...parts.map(tilesOf)] : []));
}

/**
 * Redraws the map, and returns the rows of its racks. `pick(host)` returns null to hide the host, or else
 * `{ host, highlighted }`, where `highlighted` is the set of GPUs that match. Without that set, all of them match.
 */
function drawMap(pick) {
  forgetCards();
  const rowsOf = new Map(facts.racks.map((rack) => [rack, rack.hosts.map(pick).filter(Boolean)]));
  const parts = domainParts(facts.racks, 0, rowsOf);
  const pools = facts.pools.map(pick).filter(Boolean).map(poolCard);
  const poolSection = pools.length > 0 && [el("h2.pools", "Pools that belong to no one node"), grid(pools)];
  map.replaceChildren(el("div", grid(parts), poolSection, !bodies.length && el("p.empty", "Nothing to show.")));
  drawOverview(parts);
  startDrawingCards();
  return [...rowsOf.values()].flat();
}
