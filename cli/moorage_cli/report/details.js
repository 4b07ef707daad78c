// The card that opens beside a GPU or a node.

const MOST_LISTED = 24;
const details = byId("details");

function row(term, ...values) {
  return values.flat().some(Boolean) ? [el("dt", term), el("dd", ...values)] : [];
}

function lines(items, draw = (item) => el("div", item)) {
  const rest = items.length - MOST_LISTED;
  return [...items.slice(0, MOST_LISTED).map(draw), rest > 0 && el("div.faint", `and ${number(rest)} more`)];
}

function holderLine({ pod, claim, owner, held }) {
  return el(
    "div.holder",
    el("strong", pod ?? "no pod"),
    held && el("span.badge.doubtful", "reserved"),
    claim && el("div.faint", `claim ${claim}`),
    owner && el("div.faint", "owner ", el("bdi", owner)),
  );
}

function gpuDetails(host, bank, gpu) {
  const partLine = (part) => el("div.part", `${part.name} · ${percent(part.share)}`, lines(part.holders, holderLine));
  const inPart = gpu.state === "shared" || gpu.state === "split";
  return [
    el("h3", glyph("span", gpu), el("bdi", host.name), "/", el("bdi", gpu.name)),
    el(
      "dl",
      row("State", STATES[gpu.state], inPart && `, ${percent(gpu.used ?? 0)} used`),
      row("Kind", bank.model && [el("bdi", bank.model), " · "], bank.kind),
      row("Pool", bank.pool !== host.name && bank.pool),
      row("Problem", bank.problem, host.cordoned && el("div", "The node is cordoned")),
      row("Capacity", gpu.capacity),
      row("Holders", lines(gpu.holders ?? [], holderLine)),
      row("Partitions", lines(gpu.parts ?? [], partLine)),
      row("Can give", someOf(gpu.offers ?? [], 8)),
      row("Taints", lines(gpu.taints ?? [])),
    ),
    !bank.pool && el("p.faint", "Counted by a device plugin. Which pod has which GPU is not known."),
  ];
}

function hostDetails(host) {
  const counts = tally([host]);
  const use = ([name, [requested, total]]) => el("div", `${name} ${amount(name, requested)} of ${amount(name, total)}`);
  const cause = ([name, gpus]) => el("div", `${number(gpus)} · ${causeText(name)}`);
  return [
    el("h3", el("bdi", host.name), host.cordoned && el("span.badge.doubtful", "cordoned")),
    el(
      "dl",
      row("Devices", counts.total && `${number(counts.used)} of ${number(counts.total)} used`),
      row("Kind", lines(host.banks.map((bank) => (bank.model ? `${bank.model} · ${bank.kind}` : bank.kind)))),
      row("Problem", lines(host.banks.map((bank) => bank.problem).filter(Boolean))),
      row("Stranded", Object.entries(host.stranded ?? {}).map(cause)),
      row("Requested", lines(Object.entries(host.resources ?? {}), use)),
      row("Also has", lines(host.others ?? [])),
      row("Taints", lines(host.taints ?? [])),
      row("Labels", lines(host.labels ?? [])),
    ),
  ];
}

/** Under the cell if there is room, else above it, else beside it. */
function showDetails(cell, { host, bank, gpu }) {
  details.replaceChildren(el("div", gpu ? gpuDetails(host, bank, gpu) : hostDetails(host)));
  details.hidden = false;
  const [at, own, page] = [cell.getBoundingClientRect(), details.getBoundingClientRect(), document.documentElement];
  const fitting = [at.bottom + 8, at.top - 8 - own.height].find((y) => y > 0 && y + own.height < page.clientHeight);
  const left = Math.min(fitting ? at.left - 16 : at.right + 8, page.clientWidth - own.width - 8);
  details.style.left = `${Math.max(left, 8) + scrollX}px`;
  details.style.top = `${(fitting ?? 8) + scrollY}px`;
}
