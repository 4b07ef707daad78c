// The report's search box and legend, which both filter the map, and the code that first draws the page.

const search = byId("search");
const hosts = facts.racks.flatMap((rack) => rack.hosts);
const rackOf = new Map(facts.racks.flatMap((rack) => rack.hosts.map((host) => [host, rack.name])));
const counts = countGpus([...hosts, ...facts.pools.filter((pool) => facts.kinds.includes(pool.groups[0].kind))]);
const searchTexts = new Map();
let legendFilter = null; // The pressed legend entry: a GPU state, "held" or "stranded".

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
    const holders = holdersOf(gpu).map(({ pod, claim, owner }) => [pod, claim, owner]);
    return [gpu.name, gpu.taints, gpu.partitions?.map((part) => part.name), holders];
  });

function passesLegendFilter(host, gpu) {
  if (legendFilter === "stranded") return strandedOn(host) > 0 && (gpu.used ?? 0) < 1;
  if (legendFilter === "held") return isHeld(gpu);
  return !legendFilter || gpu.state === legendFilter;
}

/** A host's row for `drawMap`, or null. A GPU matches if each word is found either in it or in its host. */
function matching(host, words) {
  const notInHost = words.filter((word) => !hostSearchText(host).includes(word));
  if (!notInHost.length && !legendFilter) return { host };
  const hasWords = (gpu) => notInHost.every((word) => gpuSearchText(gpu).includes(word));
  const highlighted = gpusOf(host).filter((gpu) => passesLegendFilter(host, gpu) && hasWords(gpu));
  return highlighted.length ? { host, highlighted: new Set(highlighted) } : null;
}

function refresh() {
  const words = escapeUnprintable(search.value).toLowerCase().split(/\s+/).filter(Boolean);
  const rows = drawMap((host) => matching(host, words));
  const gpus = sum(rows.map(({ host, highlighted }) => highlighted?.size ?? gpusOf(host).length));
  const found = `${pluralize(gpus, "GPU")} on ${pluralize(rows.length, "node")}`;
  const hint = `${byId("overview").hasChildNodes() ? "Tiles: racks, click to jump. " : ""}Thin bars: CPU, memory`;
  byId("matches").textContent = words.length || legendFilter ? found : hint;
  const text = (group) => searchText(group, () => [group.pods, group.message, group.steps]);
  drawPending(facts.pending.filter((group) => words.every((word) => text(group).includes(word))));
}

function legendEntry(key, sample, title, count) {
  const entry = el("button", sample, title, el("span.faint", number(count)));
  entry.dataset.only = key;
  entry.setAttribute("aria-pressed", false);
  entry.addEventListener("click", () => {
    legendFilter = legendFilter === key ? null : key;
    for (const button of byId("legend").children) {
      button.setAttribute("aria-pressed", button.dataset.only === legendFilter);
    }
    refresh();
  });
  return entry;
}

function drawLegend() {
  const parts = [0.3, 0.3].map((share) => ({ share, holders: [] }));
  const sample = (state) => glyph("span", { state, used: 0.5, partitions: state === "split" ? parts : [] });
  byId("legend").append(
    ...Object.entries(STATES).map(([state, title]) => legendEntry(state, sample(state), title, counts[state])),
    legendEntry("held", el("span.gpu.taken.held"), "Reserved", counts.held),
    legendEntry("stranded", el("span.mark.stranded"), "Stranded", sum(Object.values(facts.stranded))),
  );
}

document.title = escapeUnprintable(`${facts.cluster} · Moorage`);
byId("cluster").textContent = escapeUnprintable(facts.cluster);
byId("moment").textContent = escapeUnprintable(
  [
    pluralize(facts.nodes, "node"),
    facts.rack_label && `by ${facts.rack_label}`,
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
search.addEventListener("input", refresh);
document.addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target === search) return;
  event.preventDefault();
  search.focus();
});
drawFigures(counts);
drawLegend();
drawStranded();
refresh();
