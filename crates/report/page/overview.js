// The top of the page: where each run stands, and what it warned of.

/** The main figures of validation, with the means before the others. */
function validationMetrics() {
  const names = allKeys((run) => run.curves);
  const core = names.filter(
    (name) => name === "val/loss" || (name.startsWith("val-core/") && !name.endsWith("/std")),
  );
  const isMean = (name) => /\/mean@\d+$/.test(name);
  return [...core.filter(isMean), ...core.filter((name) => !isMean(name))];
}

function overviewSection() {
  return el("section.card", { id: "overview" }, runs.map(runSummary));
}

function runSummary(run) {
  const figures = [
    ["Reward", "critic/score/mean"],
    ["Loss", "train/loss"],
    ["Validation", validationMetrics().find((name) => run.curves.has(name))],
    ["Length", "response_length/mean"],
  ].flatMap(([label, metric]) => {
    const ends = run.curves.get(metric)?.ends;
    if (!ends) return [];
    const [[firstStep, first], [lastStep, last]] = ends;
    const since = firstStep === lastStep ? `at step ${lastStep}` : `from ${number(first)}`;
    return figure(
      label,
      number(last),
      since,
      `${metric} at step ${lastStep}, and at step ${firstStep}`,
    );
  });
  const step = run.curves.get("timing_s/step");
  if (step?.count) {
    const total = sum(phasesOf(run).map(({ seconds }) => seconds));
    figures.push(
      figure(
        "Time",
        duration(total),
        `${duration(step.sum / step.count)} a step`,
        "Steps, validation and saving",
      ),
    );
  }
  const shown = el("input", { type: "checkbox", checked: true, title: "Show in the charts" });
  shown.style.accentColor = `var(${run.colour})`;
  shown.onchange = () => {
    run.isShown = shown.checked;
    redrawCharts();
  };
  const name = isComparison ? el("label", shown, run.name) : run.name;
  return el(
    ".run",
    el(
      ".about",
      el("h2", name),
      describe(run).map((line) => el("p", line)),
    ),
    el("dl", figures),
  );
}

function figure(label, value, note, title) {
  return el("", { title }, el("dt", label), el("dd.value", value), el("dd", note));
}

function describe(run) {
  const method =
    run.settings.get("algorithm.adv_estimator") ?? (run.curves.has("train/loss") ? "sft" : null);
  const planned = Number(run.settings.get("trainer.total_training_steps"));
  const what = [run.settings.get("model.path"), method].filter(Boolean).join(" · ");
  if (run.lastStep === null) return [what, "No step yet"];
  const when = new Date(run.loggedAt * 1000).toLocaleString([], {
    dateStyle: "medium",
    timeStyle: "short",
  });
  return [
    what,
    `Step ${whole(run.lastStep)}${planned ? ` of ${whole(planned)}` : ""}, logged ${when}`,
  ];
}

function warningsSection() {
  const all = runs.flatMap((run) => run.warnings.map((warning) => ({ run, ...warning })));
  if (all.length === 0) return null;
  const list = el(".card.warnings");
  fillInBatches(list, all, 5, ({ run, step, finding, advice }) =>
    el(
      ".warning",
      el(
        ".when",
        step === null ? "At the start" : `Step ${whole(step)}`,
        isComparison && runLabel(run),
      ),
      el("", el("p", finding), el("p.advice", `Hint: ${advice}`)),
    ),
  );
  return section("warnings", "Warnings", null, list);
}

function gapsSection() {
  const gaps = runs.flatMap((run) =>
    run.gaps.map((gap) => el("li", isComparison && runLabel(run), gap)),
  );
  return gaps.length > 0 && section("gaps", "Not on this page", null, el("ul.card", gaps));
}
