// The panels around the map: the headline figures above it, and stranded GPUs and pending pods beside it.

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

function drawFigures(counts) {
  const figure = (title, value, ...notes) => el("div.card", el("h2", title), el("strong", value), el("p.faint", notes));
  const withVerdict = (verdict) => podsIn(facts.pending.filter((group) => group.verdict === verdict));
  const verdicts = Object.keys(VERDICTS).filter(withVerdict);
  const summaryWords = { refused: "cannot fit", fits: "could start" };
  const pending = verdicts.map((key) => `${number(withVerdict(key))} ${summaryWords[key] ?? VERDICTS[key][1]}`);
  const holds = Object.entries(facts.holds).filter(([, count]) => count);
  const unused = counts.total - counts.used;
  const stranded = sum(Object.values(facts.stranded));
  const use = figure("GPU use", counts.total ? percent(counts.used / counts.total) : "no GPUs", stateBar(counts));
  const whole = el("span.faint", ` ${number(counts.used)} of ${pluralize(counts.total, "GPU")}`);
  if (counts.total) use.querySelector("strong").append(whole);
  byId("figures").append(
    use,
    figure("Free GPUs", number(counts.free), `and ${number(unused - counts.free - counts.unusable)} in pieces`),
    facts.stranded_exact
      ? figure("Stranded GPUs", number(stranded), `${percent(unused > 0 ? stranded / unused : 0)} of what is unused`)
      : figure("Stranded GPUs", stranded ? `~${number(stranded)}` : "unknown", "see the note below"),
    figure("Pending pods", number(podsIn(facts.pending)), pending.join(", ") || "none waits"),
    figure(
      "Holds",
      number(facts.holds.leased + facts.holds.confirmed),
      holds.map(([phase, count]) => `${number(count)} ${phase}`).join(", ") || "none stands",
    ),
  );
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
      el("p.faint", "Unused GPUs that no pod like those here can take."),
      causes.length ? bars(causes, causes[0][0]) : !facts.stranded_note && el("p", "None."),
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
  const more = group.pods.length > 1 && el("span.faint", `+${number(group.pods.length - 1)}`);
  const miss = ([node, failures]) => el("div.holder", el("strong", node), failures.map((text) => el("div", text)));
  const element = el(
    "details.waiting",
    el("summary", el("bdi", group.pods[0]), more, el(`span.badge.${tone}`, verdict)),
    group.verdict === "unasked" && el("p.note", "The report's limit on questions was reached. Ask with moorage why."),
    group.node && el("p", `It would go to ${group.node}.`),
    group.message && el("p", group.message),
    group.steps && funnel(group.steps),
    group.misses && el("details", el("summary.faint", "Nearest misses"), group.misses.map(miss)),
    more && el("details", el("summary.faint", pluralize(group.pods.length, "pod")), shortList(group.pods, 200)),
    group.gang && el("p.faint", "A gang: its members were judged together."),
  );
  element.open = index < GROUPS_OPEN_AT_FIRST || group.verdict === "unasked";
  return element;
}

function drawPending(groups) {
  const ifEmpty = facts.pending.length ? "None matches." : "None.";
  const note = groups.length ? "Each is judged alone. The bars count nodes." : ifEmpty;
  byId("pending").replaceChildren(el("h2", "Pending pods"), el("p.faint", note), ...groups.map(pendingGroup));
}
