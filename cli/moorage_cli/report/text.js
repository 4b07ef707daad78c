// The report page's data, and the helpers that its other scripts share. page.py joins all the scripts into one.
// `facts` is the Facts struct of facts.py, in which a field that has its default value is absent.
// Names come from users, so every string reaches the page as a text node, through `el`, and never as HTML.

const byId = (id) => document.getElementById(id);
const facts = JSON.parse(byId("facts").textContent);

// What the reader has chosen. `update` in main.js changes it. `filter` is null, or a pressed legend entry as
// `{ name }`, or a pressed row of the table of users as `{ grouping, name }`.
const view = {
  colourBy: facts.colour_by,
  grouping: facts.colour_by === "state" ? "namespace" : facts.colour_by,
  filter: null,
  allUsers: false,
};

const STATES = { taken: "Taken", shared: "Shared", split: "Split", free: "Free", unusable: "Unusable" };
// Why a free GPU is stranded, that is, why none of the cluster's pods can use it.
const CAUSES = {
  CPU: "Too little CPU beside it",
  MEMORY: "Too little memory beside it",
  OTHER_RESOURCE: "Another resource ran out",
  SHARE_REMAINDER: "Too small a share is left",
  BROKEN_PARTITION: "No partition fits the gap",
  TAINT: "Tainted",
  CORDON: "Cordoned",
  CONSTRAINT: "Ruled out by a constraint",
  TOO_FEW: "Too few together",
  POOL_PROBLEM: "Incomplete or invalid pool",
};
const causeText = (cause) => CAUSES[cause] ?? "Another cause";

/** Escapes control and formatting characters, so that no name can hide or reorder text. */
function escapeUnprintable(text) {
  return text.replace(/[\p{Cc}\p{Cf}\p{Zl}\p{Zp}]/gu, (character) => {
    const code = character.codePointAt(0).toString(16);
    return code.length > 4 ? `\\U${code.padStart(8, "0")}` : `\\u${code.padStart(4, "0")}`;
  });
}

/** Creates an element, as in `el("p.faint", "text", child)`. Children that are false or empty are left out. */
function el(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  for (const child of children.flat(2)) {
    if (child) element.append(typeof child === "string" ? escapeUnprintable(child) : child);
  }
  return element;
}

const NUMBERS = new Intl.NumberFormat("en", { maximumFractionDigits: 1 });
const number = (value) =>
  value > 0 && value < 0.05 ? "<0.1" : NUMBERS.format(value < 1000 ? value : Math.round(value));
const pluralize = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
const sum = (values) => values.reduce((total, value) => total + value, 0);
const shortList = (names, most) =>
  names.slice(0, most).join(", ") + (names.length > most ? ` and ${number(names.length - most)} more` : "");

/** Never rounds to 0% or 100% unless the share is exactly that. */
function percent(share) {
  const rounded = Math.round(share * 100);
  return `${share > 0 && share < 1 ? Math.min(Math.max(rounded, 1), 99) : rounded}%`;
}

function formatQuantity(resource, value) {
  if (resource === "cpu") return number(value / 1000);
  if (!/(memory|storage)$|^hugepages-/.test(resource) || value < 1024) return number(value);
  const power = Math.floor(Math.log2(value) / 10);
  return number(value / 1024 ** power) + ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"][power - 1];
}

/** Sets the CSS variable from which the style sheet takes the element's width or fill. */
function withShare(element, share) {
  element.style.setProperty("--share", `${Math.min(share, 1) * 100}%`);
  return element;
}

const meter = (share) => el("span.meter", withShare(el("i"), share));
const holdersOf = (gpu) => [...(gpu.holders ?? []), ...(gpu.partitions ?? []).flatMap((part) => part.holders)];
const isHeld = (gpu) => holdersOf(gpu).some((holder) => holder.held);
const gpusOf = (host) => host.groups.flatMap((group) => group.gpus);
const strandedOn = (host) => sum(Object.values(host.stranded ?? {}));

/** How many GPUs are in each state, how many are reserved, and how much is used, counted in whole GPUs. */
function countGpus(hosts) {
  const counts = { total: 0, used: 0, held: 0, taken: 0, shared: 0, split: 0, free: 0, unusable: 0 };
  for (const gpu of hosts.flatMap(gpusOf)) {
    counts.total += 1;
    counts[gpu.state] += 1;
    counts.used += gpu.used ?? 0;
    if (isHeld(gpu)) counts.held += 1;
  }
  return counts;
}

/** A stacked bar with one segment for each state. */
function stateBar(counts) {
  const present = Object.keys(STATES).filter((state) => counts[state]);
  return el("span.stack", present.map((state) => withShare(el(`i.${state}`), counts[state] / counts.total)));
}
