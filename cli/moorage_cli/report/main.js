// Searching and filtering, and the first drawing.

const search = byId("search");
const hosts = facts.racks.flatMap((rack) => rack.hosts);
const rackOf = new Map(facts.racks.flatMap((rack) => rack.hosts.map((host) => [host, rack.name])));
const counts = tally([...hosts, ...facts.pools.filter((pool) => facts.kinds.includes(pool.banks[0].kind))]);
const searchTexts = new Map();
let only = null; // The legend's entry that is pressed.

function searchText(subject, pieces) {
  if (!searchTexts.has(subject)) searchTexts.set(subject, spelt(pieces().flat(3).join(" ")).toLowerCase());
  return searchTexts.get(subject);
}

const hostText = (host) =>
  searchText(host, () => {
    const banks = host.banks.map((bank) => [bank.kind, bank.pool, bank.model]);
    return [host.name, rackOf.get(host), host.labels, host.taints, banks];
  });

const gpuText = (gpu) =>
  searchText(gpu, () => {
    const holders = holdersOf(gpu).map((each) => [each.pod, each.claim, each.owner]);
    return [gpu.name, gpu.taints, gpu.parts?.map((part) => part.name), holders];
  });

function passes(host, gpu) {
  if (only === "stranded") return strandedOn(host) > 0 && (gpu.used ?? 0) < 1;
  return only === "held" ? isHeld(gpu) : !only || gpu.state === only;
}

/** Every word must be found, in the node or in the GPU. */
function matching(host, words) {
  const left = words.filter((word) => !hostText(host).includes(word));
  if (!left.length && !only) return { host };
  const lit = gpusOf(host).filter((gpu) => passes(host, gpu) && left.every((word) => gpuText(gpu).includes(word)));
  return lit.length ? { host, lit: new Set(lit) } : null;
}

function refresh() {
  const words = spelt(search.value).toLowerCase().split(/\s+/).filter(Boolean);
  const rows = drawMap((host) => matching(host, words));
  const gpus = sum(rows.map(({ host, lit }) => lit?.size ?? gpusOf(host).length));
  const found = `${counted(gpus, "GPU")} on ${counted(rows.length, "node")}`;
  const hint = `${byId("overview").hasChildNodes() ? "Tiles: racks, click to jump. " : ""}Thin bars: CPU, memory`;
  byId("matches").textContent = words.length || only ? found : hint;
  const text = (group) => searchText(group, () => [group.pods, group.message, group.steps]);
  drawPending(facts.pending.filter((group) => words.every((word) => text(group).includes(word))));
}

function legendEntry(key, sample, title, count) {
  const entry = el("button", sample, title, el("span.faint", number(count)));
  entry.dataset.only = key;
  entry.setAttribute("aria-pressed", false);
  entry.addEventListener("click", () => {
    only = only === key ? null : key;
    for (const each of byId("legend").children) each.setAttribute("aria-pressed", each.dataset.only === only);
    refresh();
  });
  return entry;
}

function drawLegend() {
  const parts = [0.3, 0.3].map((share) => ({ share, holders: [] }));
  const sample = (state) => glyph("span", { state, used: 0.5, parts: state === "split" ? parts : [] });
  byId("legend").append(
    ...Object.entries(STATES).map(([state, title]) => legendEntry(state, sample(state), title, counts[state])),
    legendEntry("held", el("span.gpu.taken.held"), "Reserved", counts.held),
    legendEntry("stranded", el("span.mark.stranded"), "Stranded", sum(Object.values(facts.stranded))),
  );
}

document.title = spelt(`${facts.cluster} · Moorage`);
byId("cluster").textContent = spelt(facts.cluster);
byId("moment").textContent = spelt(
  [counted(facts.nodes, "node"), facts.rack_label && `by ${facts.rack_label}`, `revision ${facts.revision}`, facts.time]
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
