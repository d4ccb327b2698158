// Where the time went.

const STEP_PHASES = [
  ["gen", "Sampling and rewards"],
  ["old_log_prob", "Old log-probs"],
  ["ref", "Reference"],
  ["values", "Values"],
  ["adv", "Advantages"],
  ["update_critic", "Updating the critic"],
  ["update_actor", "Updating the policy"],
  ["sync_rollout_weights", "Publishing the weights"],
];

/** They add up to all the time that the run measured. */
function phasesOf(run) {
  const total = (name) => run.curves.get(`timing_s/${name}`)?.sum ?? 0;
  const within = STEP_PHASES.map(([name, label]) => ({ label, seconds: total(name) }));
  const named = sum(within.map(({ seconds }) => seconds));
  return [
    ...within,
    { label: named > 0 ? "Rest of the step" : "Steps", seconds: total("step") - named },
    { label: "Validation", seconds: total("testing") },
    { label: "Saving", seconds: total("save_checkpoint") },
  ].filter(({ seconds }) => seconds > 0);
}

function timeSection() {
  const timed = runs.filter((run) => phasesOf(run).length > 0);
  if (timed.length === 0) return null;
  const cards = [
    ["timing_s/step", "Seconds a step"],
    ["perf/throughput", "Tokens a second"],
    ["fully_async/trainer/idle_ratio", "Learners' idle share"],
    ["fully_async/rollouter/idle_ratio", "Samplers' idle share"],
  ].filter(([metric]) => runs.some((run) => run.curves.has(metric)));
  const grid = el(
    ".grid",
    timed.map(phasesCard),
    cards.map(([metric, title]) => chartCard(metric, title)),
  );
  return section("time", "Time", null, grid);
}

function phasesCard(run) {
  const phases = phasesOf(run);
  const total = sum(phases.map(({ seconds }) => seconds));
  const row = ({ label, seconds }) => {
    const bar = el(".bar");
    Object.assign(bar.style, {
      width: `${(100 * seconds) / total}%`,
      background: `var(${run.colour})`,
    });
    const share = `${((100 * seconds) / total).toFixed(1)}%`;
    return el(
      "tr",
      el("th", { scope: "row" }, label),
      el("td.track", bar),
      el("td", share),
      el("td", duration(seconds)),
    );
  };
  const title = el("", el("h3", "Where it went"), el("code", isComparison ? run.name : "timing_s"));
  return el("figure.card", el("figcaption", title), el("table.phases", phases.map(row)));
}
