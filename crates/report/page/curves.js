// The curves that say whether a run learns, and a search through all the others.

const MAX_VALIDATION_CHARTS = 3;

function curvesSection() {
  const isLogged = (metric) => runs.some((run) => run.curves.has(metric));
  const varies = (metric) =>
    new Set(runs.flatMap((run) => run.curves.get(metric)?.means ?? [])).size > 1;
  const cards = [
    ["critic/score/mean", "Reward"],
    ["train/loss", "Loss"],
    ...validationMetrics()
      .slice(0, MAX_VALIDATION_CHARTS)
      .map((metric) => [metric, "Validation"]),
    ["response_length/mean", "Response length"],
    ["actor/entropy", "Entropy"],
    ["actor/kl_loss", "KL from the reference"],
    ["actor/reward_kl_penalty", "KL from the reference"],
    ["actor/ppo_kl", "KL within a step", varies],
    ["rollout_corr/k3_kl", "KL of sampler and learner"],
    ["training/off_policy/trajectory_staleness_worst/mean", "Staleness"],
    ["actor/grad_norm", "Gradient norm"],
    ["train/grad_norm", "Gradient norm"],
    ["response_length/clip_ratio", "Responses cut off"],
    ["reward/constant_groups_ratio", "Groups with equal rewards"],
    ["reward/unscored_ratio", "Responses not scored", varies],
    ["num_turns/mean", "Turns", varies],
    ["actor/dpo_loss", "DPO loss"],
    ["critic/vf_loss", "Critic's loss"],
    ["train/lr", "Learning rate"],
  ].filter(([metric, , isWanted = isLogged]) => isWanted(metric));
  if (cards.length === 0) return null;
  for (const { metric } of runs.flatMap((run) => run.warnings)) {
    if (isLogged(metric) && !cards.some(([shown]) => shown === metric))
      cards.push([metric, "Warned of"]);
  }

  const smoothing = el("input", { type: "range", min: 0, max: 1, step: 0.05, value: 0 });
  smoothing.onchange = () => {
    view.smoothing = smoothing.valueAsNumber;
    redrawCharts();
  };
  return section(
    "curves",
    "Curves",
    [el("span.note", "Drag to zoom, double-click to go back"), el("label", "Smoothing", smoothing)],
    el(
      ".grid",
      cards.map(([metric, title]) => chartCard(metric, title)),
    ),
    runs.map(mergingNote),
  );
}

function mergingNote(run) {
  const width = Math.max(...[...run.curves.values()].map((curve) => curve.width));
  const text = `A point is the mean of up to ${count(width, "step")} that end there, and the band is their range.`;
  return width > 1 && el("p.note", isComparison && runLabel(run), text);
}

function metricsSection() {
  const names = allKeys((run) => run.curves).sort();
  if (names.length === 0) return null;
  const grid = el(".grid");
  const search = searchBox(`Search ${count(names.length, "metric")}`, () => show());
  const families = [...new Set(names.map((name) => name.split("/")[0]))];
  const show = () => {
    const words = search.value.toLowerCase().split(/\s+/).filter(Boolean);
    const found = names.filter(
      (name) => words.length > 0 && words.every((word) => name.toLowerCase().includes(word)),
    );
    discardCharts(grid);
    fillInBatches(grid, found, 12, (name) => chartCard(name));
    if (words.length > 0 && found.length === 0)
      fill(grid, el("p.note", "No metric has that in its name."));
  };
  const shortcut = (family) => {
    const onclick = () => {
      search.value = family;
      show();
    };
    return el("button", family, { onclick });
  };
  return section("metrics", "All metrics", search, el(".families", families.map(shortcut)), grid);
}
