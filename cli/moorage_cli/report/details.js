// The pop-up that shows the details of a GPU or a node. map.js opens it on hover, click or keyboard focus.

const MAX_LISTED = 24;
const details = byId("details");

/** A term and its values for a <dl>, or nothing if all the values are empty. */
function row(term, ...values) {
  return values.flat().some(Boolean) ? [el("dt", term), el("dd", ...values)] : [];
}

/** One element for each of the first items, and then "and N more". */
function lines(items, draw = (item) => el("div", item)) {
  const rest = items.length - MAX_LISTED;
  return [...items.slice(0, MAX_LISTED).map(draw), rest > 0 && el("div.faint", `and ${number(rest)} more`)];
}

function holderLine({ pod, claim, owner, held, queue, workload }) {
  return el(
    "div.holder",
    el("strong", pod ?? "no pod"),
    held && el("span.badge.doubtful", "reserved"),
    workload && workload !== `Pod ${pod}` && el("div.faint", el("bdi", workload)),
    queue && el("div.faint", "queue ", el("bdi", queue)),
    claim && el("div.faint", `claim ${claim}`),
    owner && el("div.faint", "owner ", el("bdi", owner)),
  );
}

function gpuDetails(host, group, gpu) {
  const partLine = (part) => el("div.part", `${part.name} · ${percent(part.share)}`, lines(part.holders, holderLine));
  const partlyUsed = gpu.state === "shared" || gpu.state === "split";
  return [
    el("h3", glyph("span", gpu), el("bdi", host.name), "/", el("bdi", gpu.name)),
    el(
      "dl",
      row("State", STATES[gpu.state], partlyUsed && `, ${percent(gpu.used ?? 0)} used`),
      row("Kind", group.model && [el("bdi", gpu.model ?? group.model), " · "], group.kind),
      row("Pool", group.pool !== host.name && group.pool),
      row("Problem", group.problem, host.problems && el("div", `The node is ${host.problems.join(" and ")}`)),
      row("Capacity", gpu.capacity),
      row("Holders", lines(gpu.holders ?? [], holderLine)),
      row("Partitions", lines(gpu.partitions ?? [], partLine)),
      row("Can give", shortList(gpu.free_partitions ?? [], 8)),
      row("Taints", lines(gpu.taints ?? [])),
    ),
    !group.pool && el("p.faint", "Counted by a device plugin. Which pod has which GPU is not known."),
  ];
}

function hostDetails(host) {
  const counts = countGpus([host]);
  const use = ([name, [requested, total]]) =>
    el("div", `${name} ${formatQuantity(name, requested)} of ${formatQuantity(name, total)}`);
  const cause = ([name, gpus]) => el("div", `${number(gpus)} · ${causeText(name)}`);
  return [
    el("h3", el("bdi", host.name), host.problems && el("span.badge.doubtful", host.problems.join(", "))),
    el(
      "dl",
      row("Devices", counts.total && `${number(counts.used)} of ${number(counts.total)} used`),
      row("Kind", lines(host.groups.map((group) => (group.model ? `${group.model} · ${group.kind}` : group.kind)))),
      row("Problem", lines(host.groups.map((group) => group.problem).filter(Boolean))),
      row("Stranded", Object.entries(host.stranded ?? {}).map(cause)),
      row("Requested", lines(Object.entries(host.resources ?? {}), use)),
      row("Also has", lines(host.other_devices ?? [])),
      row("Taints", lines(host.taints ?? [])),
      row("Labels", lines(host.labels ?? [])),
    ),
  ];
}

/** Shows the pop-up under the cell if it fits there, or else above it, or else beside it. */
function showDetails(cell, { host, group, gpu }) {
  details.replaceChildren(el("div", gpu ? gpuDetails(host, group, gpu) : hostDetails(host)));
  details.hidden = false;
  const anchor = cell.getBoundingClientRect();
  const { width, height } = details.getBoundingClientRect();
  const page = document.documentElement;
  const top = [anchor.bottom + 8, anchor.top - 8 - height].find((y) => y > 0 && y + height < page.clientHeight);
  const left = Math.min(top ? anchor.left - 16 : anchor.right + 8, page.clientWidth - width - 8);
  details.style.left = `${Math.max(left, 8) + scrollX}px`;
  details.style.top = `${(top ?? 8) + scrollY}px`;
}
