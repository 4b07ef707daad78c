// The facts, and how they become text. Every string reaches the page through `el`, as a text node.

const byId = (id) => document.getElementById(id);
const facts = JSON.parse(byId("facts").textContent);

const STATES = { taken: "Taken", shared: "Shared", split: "Split", free: "Free", unusable: "Unusable" };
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

/** Spells out control and formatting characters, so that no name can hide or reorder text. */
function spelt(text) {
  return text.replace(/[\p{Cc}\p{Cf}\p{Zl}\p{Zp}]/gu, (each) => {
    const code = each.codePointAt(0).toString(16);
    return code.length > 4 ? `\\U${code.padStart(8, "0")}` : `\\u${code.padStart(4, "0")}`;
  });
}

/** `el("p.faint", "text", child)`. Children that are false or empty are left out. */
function el(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  for (const child of children.flat(2)) {
    if (child) element.append(typeof child === "string" ? spelt(child) : child);
  }
  return element;
}

const NUMBERS = new Intl.NumberFormat("en", { maximumFractionDigits: 1 });
const number = (value) =>
  value > 0 && value < 0.05 ? "<0.1" : NUMBERS.format(value < 1000 ? value : Math.round(value));
const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
const sum = (values) => values.reduce((total, value) => total + value, 0);
const someOf = (names, most) =>
  names.slice(0, most).join(", ") + (names.length > most ? ` and ${number(names.length - most)} more` : "");

/** Only none is 0%, and only all is 100%. */
function percent(share) {
  const rounded = Math.round(share * 100);
  return `${share > 0 && share < 1 ? Math.min(Math.max(rounded, 1), 99) : rounded}%`;
}

function amount(resource, value) {
  if (resource === "cpu") return number(value / 1000);
  if (!/(memory|storage)$|^hugepages-/.test(resource) || value < 1024) return number(value);
  const power = Math.floor(Math.log2(value) / 10);
  return number(value / 1024 ** power) + ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"][power - 1];
}

function sized(element, share) {
  element.style.setProperty("--share", `${Math.min(share, 1) * 100}%`);
  return element;
}

const meter = (share) => el("span.meter", sized(el("i"), share));
const holdersOf = (gpu) => [...(gpu.holders ?? []), ...(gpu.parts ?? []).flatMap((part) => part.holders)];
const isHeld = (gpu) => holdersOf(gpu).some((holder) => holder.held);
const gpusOf = (host) => host.banks.flatMap((bank) => bank.gpus);
const strandedOn = (host) => sum(Object.values(host.stranded ?? {}));

/** How many GPUs are in each state, and how much is used and left of them, in whole GPUs. */
function tally(hosts) {
  const counts = { total: 0, used: 0, held: 0, taken: 0, shared: 0, split: 0, free: 0, unusable: 0 };
  for (const gpu of hosts.flatMap(gpusOf)) {
    counts.total += 1;
    counts[gpu.state] += 1;
    counts.used += gpu.used ?? 0;
    counts.held += isHeld(gpu);
  }
  return counts;
}

function stack(counts) {
  const present = Object.keys(STATES).filter((state) => counts[state]);
  return el("span.stack", present.map((state) => sized(el(`i.${state}`), counts[state] / counts.total)));
}
