// The browser of sampled groups: a list of one step's prompts, and one prompt's responses.

const GROUP_FILTERS = [
  ["All groups", () => true],
  ["Rewards differ", (scores) => new Set(scored(scores)).size > 1],
  ["Rewards are equal", (scores) => new Set(scored(scores)).size === 1],
  ["Not all scored", (scores) => scores.includes(null)],
];

function scored(scores) {
  return scores.filter((score) => score !== null);
}

function samplesSection() {
  const sets = runs.flatMap((run) =>
    [
      ["Training", run.training],
      ["Validation", run.validation],
    ]
      .filter(([, samples]) => samples)
      .map(([kind, samples]) => ({
        ...samples,
        name: isComparison ? `${run.name}: ${kind}` : kind,
      })),
  );
  if (sets.length > 0) return sampleBrowser(sets);
  const advice =
    "No responses were found. A run keeps them if it has trainer.rollout_data_dir or trainer.validation_data_dir.";
  const isRl = runs.some((run) => run.settings.has("rollout.n"));
  return isRl && section("samples", "Samples", null, el("p.card.empty", advice));
}

function sampleBrowser(sets) {
  const [list, detail, note, stepName] = [el(".groups"), el(".detail"), el("p.note"), el("output")];
  const slider = el("input", {
    type: "range",
    min: 0,
    ariaLabel: "Step",
    oninput: () => showStep(),
  });
  const set = choice(
    "Responses of",
    sets.map(({ name }) => name),
    () => showSet(),
  );
  const filter = choice(
    "Filter",
    GROUP_FILTERS.map(([name]) => name),
    () => showStep(),
  );
  const search = searchBox("Search this step", () => showStep());
  // Validation has the same ids at every step, so the slider follows one prompt through the run.
  let chosenId = null;
  let shade = null;

  const showSet = () => {
    const { steps } = sets[set.selectedIndex];
    shade = shading(steps.flatMap(({ groups }) => groups.flatMap(({ scores }) => scored(scores))));
    slider.max = steps.length - 1;
    slider.value = slider.max;
    showStep();
  };
  const showStep = () => {
    const { steps, recordedSteps } = sets[set.selectedIndex];
    const { step, groups, hasMore } = steps[slider.valueAsNumber];
    const [, passes] = GROUP_FILTERS[filter.selectedIndex];
    const found = groups.filter((group) => passes(group.scores) && mentions(group, search.value));
    const gist = gistAmong(groups);
    const chosen = found.find(({ id }) => id === chosenId) ?? found[0];
    fillInBatches(list, found, 200, (group) => {
      const row = el(
        "button.group",
        el("span.gist", gist(group)),
        el("span.dots", group.scores.slice(0, 64).map(dot)),
      );
      row.ariaCurrent = String(group === chosen);
      row.onclick = () => {
        chosenId = group.id;
        for (const other of list.children) other.ariaCurrent = String(other === row);
        showGroup(group);
      };
      return row;
    });
    showGroup(chosen);
    fill(stepName, `Step ${whole(step)}`);
    const kept = `${hasMore ? "only the first" : "all"} of this step's groups (${whole(groups.length)})`;
    fill(
      note,
      `The page holds ${steps.length} of ${count(recordedSteps, "recorded step")}, and ${kept}.`,
    );
  };
  const showGroup = (group) => {
    const { pictures } = sets[set.selectedIndex];
    fill(detail, group ? groupDetail(group, dot, pictures) : el("p.empty", "No group matches."));
    detail.scrollTop = 0;
  };
  const dot = (score) => {
    const element = el(score === null ? "span.dot.unscored" : "span.dot", {
      title: scoreText(score),
    });
    if (score !== null) element.style.setProperty("--shade", `${100 * shade(score)}%`);
    return element;
  };

  showSet();
  const controls = [set, el("label", slider, stepName), filter, search];
  return section("samples", "Samples", controls, el(".card.browser", list, detail), note);
}

/** From 0 for the lowest of these scores to 1 for the highest. If all are equal, by their sign. */
function shading(scores) {
  const [low, high] = [Math.min, Math.max].map((pick) =>
    scores.reduce((a, b) => pick(a, b), scores[0]),
  );
  return (score) => (high > low ? (score - low) / (high - low) : Number(score > 0));
}

function scoreText(score) {
  return score === null ? "not scored" : number(score);
}

function plain(pieces) {
  return pieces.map(({ own, other }) => own ?? other ?? " ").join("");
}

function mentions({ prompt, responses }, words) {
  const texts = [prompt, ...responses.map(({ text }) => text)];
  return (
    !words || texts.some((pieces) => plain(pieces).toLowerCase().includes(words.toLowerCase()))
  );
}

/** Names a group by its prompt, less the first and last lines that all of `groups` share. */
function gistAmong(groups) {
  const linesOf = (group) => plain(group.prompt).split("\n");
  const all = groups.map(linesOf);
  const shared = (at) =>
    Math.max(
      0,
      all[0].findIndex((_, index) =>
        all.some((lines) => lines.at(at(index)) !== all[0].at(at(index))),
      ),
    );
  const [head, tail] = [shared((index) => index), shared((index) => -1 - index)];
  return (group) => {
    const lines = linesOf(group);
    return (
      lines
        .slice(head, lines.length - tail)
        .join(" ")
        .trim()
        .slice(0, 200) || group.id
    );
  };
}

function groupDetail(group, dot, pictures) {
  const scores = scored(group.scores);
  const mean = sum(scores) / scores.length;
  const response = ({ text, tokens, learned, error, fields }, index) => {
    const score = group.scores[index];
    const lead = score !== null && new Set(scores).size > 1 && score - mean;
    const facts = [
      lead !== false && `${lead < 0 ? "−" : "+"}${number(Math.abs(lead))} from the mean`,
      tokens !== null &&
        count(tokens, "token") +
          (learned !== null && learned < tokens ? `, ${whole(learned)} learned` : ""),
    ];
    const header = el(
      "header",
      dot(score),
      el("strong", scoreText(score)),
      facts.map((fact) => fact && el("span", fact)),
    );
    header.append(...fields.map(field));
    return el("article.response", header, passage(text, pictures), error && el("p.bad", error));
  };
  const about = [
    ["source", group.source],
    ["ground truth", group.truth],
  ].filter(([, value]) => value);
  const hidden = group.scores.length - group.responses.length;
  return [
    el(
      "article.prompt",
      el("header", el("strong", "Prompt"), el("span", group.id), about.map(field)),
      passage(group.prompt, pictures),
    ),
    group.responses.map(response),
    hidden > 0 &&
      el("p.empty", `The page leaves out ${count(hidden, "more response")} of this group.`),
  ];
}

function field([name, value]) {
  return el("span.field", `${name} `, el("bdi", value));
}

function passage(pieces, pictures) {
  const picture = (digest) =>
    Object.hasOwn(pictures, digest) && pictures[digest]
      ? el("img", { src: pictures[digest], alt: "A picture that the model saw", title: digest })
      : el(".gap", { title: digest }, "Picture left out");
  const piece = ({ own, other, gap, images }) => {
    if (images) return el(".pictures", images.map(picture));
    if (gap) return el(".gap", `${count(gap, "character")} left out`);
    return el(own ? "pre" : "pre.other", own ?? other);
  };
  return el(".passage", pieces.length > 0 ? pieces.map(piece) : el(".gap", "No text"));
}
