// The report's search box, legend and choice of colours, and the code that first draws the page.

const LEGEND_USERS = 12;
const search = byId("search");
const hosts = hostsIn(facts.racks);
const rackOf = new Map(facts.racks.flatMap((rack) => rack.hosts.map((host) => [host, pathOf(rack)])));
const counts = countGpus([...hosts, ...facts.pools.filter((pool) => facts.kinds.includes(pool.groups[0].kind))]);
const searchTexts = new Map();

/** The lower-case text in which a search looks for a host, GPU or group of pods. It is built once and cached. */
function searchText(subject, pieces) {
  if (!searchTexts.has(subject)) searchTexts.set(subject, escapeUnprintable(pieces().flat(3).join(" ")).toLowerCase());
  return searchTexts.get(subject);
}

const hostSearchText = (host) =>
  searchText(host, () => {
    const groups = host.groups.map((group) => [group.kind, group.pool, group.model]);
    return [host.name, rackOf.get(host), host.labels, host.taints, groups];
  });

const gpuSearchText = (gpu) =>
  searchText(gpu, () => {
    const holders = holdersOf(gpu).map((each) => [each.pod, each.claim, each.owner, each.queue, each.workload]);
    return [gpu.name, gpu.model, gpu.taints, gpu.partitions?.map((part) => part.name), holders];
  });

function passesFilter(host, group, gpu) {
  const { filter } = view;
  if (!filter) return true;
  if (filter.grouping) return usesGpu(filter, group, gpu);
  if (filter.name === "stranded") return strandedOn(host) > 0 && (gpu.used ?? 0) < 1;
  if (filter.name === "whole") return host.whole_free;
  return filter.name === "held" ? isHeld(gpu) : gpu.state === filter.name;
}

/** A host's row for `drawMap`, or null. A GPU matches if each word is found either in it or in its host. */
function matching(host, words) {
  const notInHost = words.filter((word) => !hostSearchText(host).includes(word));
  if (!notInHost.length && !view.filter) return { host };
  const hasWords = (gpu) => notInHost.every((word) => gpuSearchText(gpu).includes(word));
  const passing = host.groups.flatMap((group) => group.gpus.filter((gpu) => passesFilter(host, group, gpu)));
  const highlighted = passing.filter(hasWords);
  return highlighted.length ? { host, highlighted: new Set(highlighted) } : null;
}

/** Changes the view and draws it. A button that had the focus is drawn anew, and gets it back. */
function update(changes) {
  Object.assign(view, changes);
  const focused = document.activeElement.dataset.only;
  const place = document.activeElement.closest("#legend, #users");
  const words = escapeUnprintable(search.value).toLowerCase().split(/\s+/).filter(Boolean);
  const rows = drawMap((host) => matching(host, words));
  const gpus = sum(rows.map(({ host, highlighted }) => highlighted?.size ?? gpusOf(host).length));
  const found = `${pluralize(gpus, "GPU")} on ${pluralize(rows.length, "node")}`;
  byId("matches").textContent = words.length || view.filter ? found : "Thin bars: CPU, memory";
  const text = (group) => searchText(group, () => [group.pods, group.workload, group.message, group.steps]);
  drawPending(facts.pending.filter((group) => words.every((word) => text(group).includes(word))));
  drawLegend();
  drawUse(words);
  for (const button of document.querySelectorAll(".choices button")) {
    button.setAttribute("aria-pressed", view[button.parentElement.id] === button.value);
  }
  [...(place?.querySelectorAll("button") ?? [])].find((button) => button.dataset.only === focused)?.focus();
}

/** Makes a button that shows only the GPUs that pass a filter, and all again when it is pressed once more. */
function toggleFilter(button, filter) {
  const pressed = view.filter?.name === filter.name && view.filter.grouping === filter.grouping;
  button.dataset.only = filter.name;
  button.setAttribute("aria-pressed", pressed);
  button.addEventListener("click", () => update({ filter: pressed ? null : filter }));
  return button;
}

function drawLegend() {
  const entry = (filter, sample, title, count) =>
    toggleFilter(el("button", sample, el("bdi", title), el("span.faint", number(count))), filter);
  const parts = [0.3, 0.3].map((share) => ({ share, holders: [] }));
  const stateEntry = (state) => {
    const sample = glyph("span", { state, used: 0.5, partitions: state === "split" ? parts : [] });
    return entry({ name: state }, sample, STATES[state], counts[state]);
  };
  const grouping = view.colourBy;
  const users = grouping === "state" ? null : facts.use[grouping].filter((row) => row.gpus);
  const userEntry = ({ name, gpus }) => entry({ grouping, name }, userGlyph("span", grouping, [[name, 1]]), name, gpus);
  const stranded = sum(Object.values(facts.stranded));
  const entries = [
    users?.slice(0, LEGEND_USERS).map(userEntry),
    users?.length > LEGEND_USERS && el("span.faint", `and ${number(users.length - LEGEND_USERS)} more`),
    (users ? ["free", "unusable"] : Object.keys(STATES)).map(stateEntry),
    counts.held && entry({ name: "held" }, el(`span.gpu.held.${users ? "user" : "taken"}`), "Reserved", counts.held),
    wholeFree(hosts) && entry({ name: "whole" }, el("span.gpu.whole"), "Whole free nodes", wholeFree(hosts)),
    stranded && entry({ name: "stranded" }, el("span.mark.stranded"), "Stranded", stranded),
  ];
  byId("legend").replaceChildren(...entries.flat().filter(Boolean));
}

/** A row of buttons, of which one is pressed. `changes(value)` is what pressing one does to the view. */
function drawChoices(id, titles, changes) {
  for (const [value, title] of Object.entries(titles)) {
    const button = Object.assign(el("button", title), { value });
    button.addEventListener("click", () => update({ filter: null, allUsers: false, ...changes(value) }));
    byId(id).append(button);
  }
}

document.title = escapeUnprintable(`${facts.cluster} · Moorage`);
byId("cluster").textContent = escapeUnprintable(facts.cluster);
byId("moment").textContent = escapeUnprintable(
  [
    pluralize(facts.nodes, "node"),
    facts.levels.length && `by ${facts.levels.join(" › ")}${facts.topology && ` (${facts.topology})`}`,
    `revision ${facts.revision}`,
    facts.time,
  ]
    .filter(Boolean)
    .join(" · "),
);
byId("theme").addEventListener("click", () => {
  const { style } = document.documentElement;
  const dark = style.colorScheme ? style.colorScheme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  style.colorScheme = dark ? "light" : "dark";
});
search.addEventListener("input", () => update({}));
document.addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target === search) return;
  event.preventDefault();
  search.focus();
});
const longestName = hosts.reduce((most, host) => Math.max(most, (host.short_name ?? host.name).length), 0);
map.style.setProperty("--name", `${Math.min(longestName, 26) * 7 + 4}px`);
const { model: _, ...COLOURINGS } = { state: "State", ...GROUPINGS };
drawChoices("colourBy", COLOURINGS, (colourBy) => {
  return colourBy === "state" ? { colourBy } : { colourBy, grouping: colourBy };
});
drawChoices("grouping", GROUPINGS, (grouping) => {
  return view.colourBy === "state" || grouping === "model" ? { grouping } : { grouping, colourBy: grouping };
});
drawHeadline();
drawFigures(counts);
drawStranded();
update({});
