// The page, from top to bottom. A section with nothing to show is left out.

const comparedSettings = isComparison && settingsSection();
const sections = [
  warningsSection(),
  curvesSection(),
  comparedSettings,
  samplesSection(),
  timeSection(),
  metricsSection(),
  !isComparison && settingsSection(),
  gapsSection(),
].filter(Boolean);

const link = (part) =>
  el(`a.to-${part.id}`, { href: `#${part.id}` }, part.querySelector("h2").textContent);
const hasNoWarnings =
  runs.every((run) => run.warnings.length === 0) && runs.some((run) => run.lastStep);

document.title = `${runs.map((run) => run.name).join(", ")} · ferl report`;
document.body.append(
  el(
    "nav",
    el(
      "",
      el("h1", "ferl ", el("span", "report")),
      sections.map(link),
      hasNoWarnings && el("span.calm", "No warnings"),
    ),
  ),
  el("main", overviewSection(), sections),
  el(
    "footer",
    `Written by ferl ${report.version}. Charts by plotly.js ${Plotly.version}, © Plotly, Inc., under the MIT licence.`,
  ),
);
