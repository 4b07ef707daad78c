// Who uses what: the table of namespaces, queues, workloads and GPU models, and the map's colours for the first three.
// There are more teams than colours that anyone can tell apart, so each also gets a code of two characters.

const GROUPINGS = { namespace: "Namespace", queue: "Queue", workload: "Workload", model: "Model" };
const COLOURS = 10;
const MAX_CODES = 1000;
const FIRST_ROWS = 8;
const MAX_ROWS = 200;
const NAME_OF = {
  namespace: (holder) => holder.pod.split("/")[0],
  queue: (holder) => holder.queue ?? "(no queue)",
  workload: (holder) => holder.workload,
};
const tagCache = {};

const usersName = (grouping, holder) => (holder.workload ? NAME_OF[grouping](holder) : "(no pod)");

/** Codes that would remind a reader of the name, best first. */
function codesFor(name) {
  const words = name.split("/").at(-1).toUpperCase().match(/[A-Z0-9]+/g) ?? ["X"];
  const letters = words.join("");
  const ending = words.length > 1 ? [words.at(-1).length === 2 && words.at(-1), letters[0] + words.at(-1)[0]] : [];
  const others = [...letters.slice(1)].map((letter) => letters[0] + letter.toLowerCase());
  return [...ending, ...others].filter(Boolean);
}

function* spareCodes() {
  const characters = "abcdefghijkmnpqrstuvwxyz123456789";
  for (const first of characters) for (const second of characters) yield first + second;
}

/** The colour and code of each of the largest users, by name. No two have the same code. */
function tagsOf(grouping) {
  if (tagCache[grouping]) return tagCache[grouping];
  const [tags, taken, spare] = [new Map(), new Set(), spareCodes()];
  // A name in brackets, such as "(no queue)", is nobody's.
  for (const { name } of facts.use[grouping].filter((row) => row.gpus && row.name[0] !== "(").slice(0, MAX_CODES)) {
    let code = codesFor(name).find((each) => !taken.has(each));
    while (!code || taken.has(code)) code = spare.next().value;
    taken.add(code);
    tags.set(name, { code, colour: `var(--user-${tags.size % COLOURS})` });
  }
  return (tagCache[grouping] = tags);
}

const tagOf = (grouping, name) => tagsOf(grouping).get(name) ?? { code: "·", colour: "var(--line)" };

/** A GPU's users with their shares, largest first. The holders of one device are taken to have equal parts of it. */
function usersOf(grouping, gpu) {
  const shares = new Map();
  for (const { share, holders } of gpu.partitions ?? [{ share: gpu.used ?? 0, holders: gpu.holders ?? [{}] }]) {
    for (const name of holders.map((holder) => usersName(grouping, holder))) {
      shares.set(name, (shares.get(name) ?? 0) + share / holders.length);
    }
  }
  return [...shares].filter(([, share]) => share).sort((one, other) => other[1] - one[1]);
}

/** A cell that is filled with its users' colours, and has the code of the largest. */
function userGlyph(tag, grouping, users) {
  const cell = el(`${tag}.gpu.user`, tagOf(grouping, users[0][0]).code);
  let filled = 0;
  const stops = users.map(([name, share]) => `${tagOf(grouping, name).colour} 0 ${(filled += share) * 100}%`);
  cell.style.setProperty("--fill", stops.join(", "));
  cell.classList.toggle("mixed", users.length > 1);
  return cell;
}

/** A stacked bar with one segment for each colour that the GPUs' users have, and then the unused part. */
function userBar(grouping, gpus) {
  const shares = new Map();
  for (const [name, share] of gpus.flatMap((gpu) => usersOf(grouping, gpu))) {
    const { colour } = tagOf(grouping, name);
    shares.set(colour, (shares.get(colour) ?? 0) + share / gpus.length);
  }
  const segments = [...shares].sort().map(([colour, share]) => {
    const segment = withShare(el("i"), share);
    segment.style.setProperty("--fill", colour);
    return segment;
  });
  return el("span.stack", segments, withShare(el("i"), 1 - sum([...shares.values()])));
}

function usesGpu({ grouping, name }, group, gpu) {
  if (grouping === "model") return (gpu.model ?? group.model ?? group.kind) === name;
  return usersOf(grouping, gpu).some(([user]) => user === name);
}

function useRow(grouping, row, largest) {
  const isModel = grouping === "model";
  const notes = isModel
    ? [`${number(row.free)} of ${number(row.total)} free`, pluralize(row.freeNodes, "whole free node")]
    : [
        row.pods && `${pluralize(row.pods, "pod")} on ${pluralize(row.nodes, "node")}`,
        row.reserved && `${pluralize(row.reserved, "GPU")} reserved`,
        row.pending && `${number(row.pending)}\u00a0pending`,
      ];
  const button = el(
    "button.use-row",
    !isModel && row.gpus ? userGlyph("span", grouping, [[row.name, 1]]) : el("span"),
    el("span", el("bdi", row.name), el("small.faint", notes.filter(Boolean).join(" · "))),
    meter(row.gpus / (isModel ? row.total : largest || 1)),
    el("b", number(row.gpus)),
  );
  return toggleFilter(button, { grouping, name: row.name });
}

/** Draws the rows that have all the words, or every row if none has. */
function drawUse(words) {
  const { grouping } = view;
  const all = grouping === "model" ? facts.models : facts.use[grouping];
  const found = all.filter((row) => words.every((word) => row.name.toLowerCase().includes(word)));
  const rows = found.length ? found : all;
  const shown = rows.slice(0, view.allUsers || rows.length <= FIRST_ROWS + 2 ? MAX_ROWS : FIRST_ROWS);
  const rest = rows.slice(shown.length);
  const restText = `${number(rest.length)} more, with ${pluralize(sum(rest.map((row) => row.gpus)), "GPU")}`;
  const more = view.allUsers ? el("p.faint", `${restText}. Search to find one.`) : el("button.more", restText);
  more.addEventListener("click", () => update({ allUsers: true }));
  byId("users").replaceChildren(
    el("div", shown.map((row) => useRow(grouping, row, all[0].gpus)), rest.length > 0 && more),
    rows.length ? "" : el("p.faint", "No GPU is in use."),
  );
}
