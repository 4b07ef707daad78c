// The panels around the map: the headline and figures above it, and stranded GPUs and pending pods beside it.

// For each verdict on a group of pending pods: the badge's CSS class and its text.
const VERDICTS = {
  refused: ["bad", "does not fit"],
  undecided: ["doubtful", "undecided"],
  error: ["doubtful", "cannot be judged"],
  unasked: ["doubtful", "not judged"],
  fits: ["good", "fits now"],
};
const MAX_STEPS = 8;
const GROUPS_OPEN_AT_FIRST = 2;

const podsIn = (groups) => sum(groups.map((group) => group.pods.length));

/** A command that one click selects whole. Its lines break between words, not at an option's hyphens. */
function commandLine({ command }) {
  if (!command) return null;
  const words = command.split(" ").flatMap((word, index) => [index && " ", el("span", word)]);
  return el("p.command", el("span.faint", "To see what would make it fit:"), el("code", words));
}

function drawHeadline() {
  const first = facts.pending.find((group) => group.verdict === "refused" && group.wants_devices);
  const name = first && el("b", el("bdi", first.workload ?? first.pods[0]));
  const title = first && [name, ` (${pluralize(first.pods.length, "pod")})`];
  byId("headline").append(
    el(
      "div",
      el("h2", facts.headline),
      first && el("p", title, first.message ? [" is waiting: ", el("bdi", first.message)] : " fits on no node."),
      facts.topology_note && el("p.note", `The HyperNodes are not drawn: ${facts.topology_note}`),
    ),
    (first && commandLine(first)) ?? "",
  );
  byId("headline").classList.toggle("waits", Boolean(first));
}

/** The most whole free nodes that one domain has, for each level, narrowest first. */
function wholeNodesNote() {
  const most = (depth) => {
    const domains = domainsOf(facts.racks, depth).filter(([rack]) => pathOf(rack)[depth]);
    return domains.reduce((best, racks) => Math.max(best, wholeFree(hostsIn(racks))), 0);
  };
  const levels = facts.levels.map((_, depth) => `${number(most(depth))} in one ${levelName(depth)}`).reverse();
  return levels.length && wholeFree(hosts) ? `at most ${levels.join(", ")}` : "with every GPU free";
}

function drawFigures(counts) {
  const figure = (title, value, ...notes) => el("div.card", el("h2", title), el("strong", value), el("p.faint", notes));
  const withVerdict = (verdict) => podsIn(facts.pending.filter((group) => group.verdict === verdict));
  const verdicts = Object.keys(VERDICTS).filter(withVerdict);
  const summaryWords = { refused: "cannot fit", fits: "could start" };
  const pending = verdicts.map((key) => `${number(withVerdict(key))} ${summaryWords[key] ?? VERDICTS[key][1]}`);
  const holds = Object.entries(facts.holds).filter(([, count]) => count);
  const unused = counts.total - counts.used;
  const pieces = unused - counts.free - counts.unusable;
  const { usable } = facts;
  const use = figure("GPU use", counts.total ? percent(counts.used / counts.total) : "no GPUs", stateBar(counts));
  const whole = el("span.faint", ` ${number(counts.used)} of ${pluralize(counts.total, "GPU")}`);
  if (counts.total) use.querySelector("strong").append(whole);
  byId("figures").append(
    use,
    figure("Free GPUs", number(counts.free), pieces > 0.001 && `and ${number(pieces)} in pieces`),
    figure("Whole free nodes", number(wholeFree(hosts)), wholeNodesNote()),
    usable && (usable.exact || usable.gpus)
      ? figure("Usable GPUs", `${usable.exact ? "" : "≥ "}${number(usable.gpus)}`, "for the pending pods together")
      : figure("Usable GPUs", "unknown", "not every pod could be judged"),
    figure("Pending pods", number(podsIn(facts.pending)), pending.join(", ") || "none waits"),
  );
  if (!holds.length) return;
  const phases = holds.map(([phase, count]) => `${number(count)} ${phase}`).join(", ");
  byId("figures").append(figure("Holds", number(facts.holds.leased + facts.holds.confirmed), phases));
}

function bars(steps, total) {
  const step = ([count, text]) => [el("b", number(count)), meter(count / total), el("span", text)];
  return el("div.bars", steps.map(step));
}

function drawStranded() {
  const causes = Object.entries(facts.stranded).map(([cause, gpus]) => [gpus, causeText(cause)]);
  byId("stranded").append(
    el(
      "div",
      el("h2", el("span.mark.stranded"), "Stranded capacity"),
      el("p.faint", "Unused GPUs that no pod like those here can take, however small."),
      causes.length ? bars(causes, causes[0][0]) : facts.stranded_exact && el("p", "None."),
      facts.stranded_note && el("p.note", facts.stranded_note),
    ),
  );
}

/** A bar for each reason why a pod does not fit, with the number of nodes that it rules out. */
function funnel(steps) {
  const nodesIn = (some) => sum(some.map(([nodes]) => nodes));
  const shown = steps.slice(0, MAX_STEPS);
  const rest = steps.slice(MAX_STEPS);
  if (rest.length) {
    const verb = nodesIn(rest) === 1 ? "fails" : "fail";
    shown.push([nodesIn(rest), `${verb} in ${pluralize(rest.length, "other way")}`]);
  }
  return bars(shown, nodesIn(steps));
}

function pendingGroup(group, index) {
  const [tone, verdict] = VERDICTS[group.verdict];
  const more = group.pods.length > 1;
  const size = group.workload ? `×${number(group.pods.length)}` : `+${number(group.pods.length - 1)}`;
  const count = more && el("span.faint", size);
  const miss = ([node, failures]) => el("div.holder", el("strong", node), failures.map((text) => el("div", text)));
  const element = el(
    "details.waiting",
    el("summary", el("bdi", group.workload ?? group.pods[0]), count, el(`span.badge.${tone}`, verdict)),
    group.verdict === "unasked" && el("p.note", "The report's limit on questions was reached. Ask with moorage why."),
    group.node && el("p", `It would go to ${group.node}.`),
    group.message && el("p", group.message),
    group.steps && funnel(group.steps),
    group.misses && el("details", el("summary.faint", "Nearest misses"), group.misses.map(miss)),
    (more || group.workload) &&
      el("details", el("summary.faint", pluralize(group.pods.length, "pod")), shortList(group.pods, 200)),
    group.gang && el("p.faint", "A gang: its members were judged together."),
    commandLine(group),
  );
  element.open = index < GROUPS_OPEN_AT_FIRST || group.verdict === "unasked";
  return element;
}

function drawPending(groups) {
  const ifEmpty = facts.pending.length ? "None matches." : "None.";
  const note = groups.length ? "Each is judged alone. The bars count nodes." : ifEmpty;
  byId("pending").replaceChildren(el("h2", "Pending pods"), el("p.faint", note), ...groups.map(pendingGroup));
}
