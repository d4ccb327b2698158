// One metric of all runs, drawn by plotly.js. All charts share their range of steps.

const view = { smoothing: 0, steps: null };
const charts = new Map();

// A chart is drawn as it nears the screen, since a run may have hundreds.
const nearScreen = new IntersectionObserver(
  (entries) => {
    for (const { target, isIntersecting } of entries) {
      const chart = charts.get(target);
      if (!chart) continue;
      chart.isNear = isIntersecting;
      if (isIntersecting && chart.isStale) drawChart(chart);
    }
  },
  { rootMargin: "600px" },
);

function redrawCharts() {
  for (const chart of charts.values()) {
    chart.isStale = true;
    if (chart.isNear) drawChart(chart);
  }
}

function discardCharts(container) {
  for (const plot of container.querySelectorAll(".plot")) {
    nearScreen.unobserve(plot);
    charts.delete(plot);
    Plotly.purge(plot);
  }
}

function chartCard(metric, title) {
  const plot = el(".plot", { role: "img", ariaLabel: `${metric} by step` });
  const chart = { metric, plot, isLog: false, isStale: true, isNear: false, values: null };
  charts.set(plot, chart);
  nearScreen.observe(plot);

  const having = runs.filter((run) => run.curves.has(metric));
  const curves = having.map((run) => run.curves.get(metric));
  const log = el("button.toggle", "log", { title: "Logarithmic scale", ariaPressed: "false" });
  log.onclick = () => {
    chart.isLog = !chart.isLog;
    chart.values = null;
    log.ariaPressed = String(chart.isLog);
    drawChart(chart);
  };
  const isPositive = curves.every((curve) =>
    (curve.lows ?? curve.means).every((y) => y === null || y > 0),
  );
  const broken = having.flatMap((run, index) => {
    const { notFinite, firstNotFinite } = curves[index];
    const text = `Not finite at ${count(notFinite, "step")}, first at step ${firstNotFinite}`;
    return notFinite ? el("p.bad", isComparison ? `${run.name}: ${text}` : text) : [];
  });
  const heading = el("", title && el("h3", title), el("code", { title: metric }, metric));
  const card = el("figure.card", el("figcaption", heading, isPositive && log), plot, broken);
  card.dataset.metric = metric;
  return card;
}

async function drawChart(chart) {
  chart.isStale = false;
  const isNew = !chart.plot.data;
  const shown = runs.filter((run) => run.isShown && run.curves.has(chart.metric));
  const traces = shown.flatMap((run) => tracesOf(run, run.curves.get(chart.metric)));
  const options = {
    displayModeBar: false,
    responsive: true,
    showTips: false,
    doubleClick: "autosize",
  };
  await Plotly.react(chart.plot, traces, layoutOf(chart, shown), options);
  if (!isNew || !charts.has(chart.plot)) return;
  chart.plot.on("plotly_relayout", (change) => {
    if (!Object.keys(change).some((key) => key.includes("range"))) return;
    const { xaxis, yaxis } = chart.plot.layout;
    view.steps = xaxis.autorange ? null : [...xaxis.range];
    if (!view.steps) charts.forEach((other) => (other.values = null));
    chart.values = yaxis.autorange ? null : [...yaxis.range];
    redrawCharts();
  });
}

function tracesOf(run, curve) {
  const colour = themed(run.colour);
  const line = { color: colour, width: 2, dash: run.dash };
  const behind = { x: curve.steps, mode: "lines", hoverinfo: "skip" };
  const reach = Math.floor((view.smoothing * curve.steps.length) / 10);
  const traces = [];
  if (curve.lows) {
    const edge = { ...behind, line: { width: 0 } };
    traces.push(
      { ...edge, y: curve.lows },
      { ...edge, y: curve.highs, fill: "tonexty", fillcolor: `${colour}2b` },
    );
  } else if (reach) {
    traces.push({ ...behind, y: curve.means, line: { ...line, width: 1 }, opacity: 0.3 });
  }
  traces.push({
    x: curve.steps,
    y: movingMean(curve.means, reach),
    mode: curve.steps.length <= 30 ? "lines+markers" : "lines",
    line,
    marker: { size: 5 },
    // plotly reads a few tags and `%{...}` in its labels.
    name: run.name.replace(/[&<>%]/g, (character) => `&#${character.charCodeAt(0)};`),
    hovertemplate: isComparison ? "%{y:.5~g}" : "%{y:.5~g}<extra></extra>",
  });
  return traces;
}

/** Centred, so that it does not lag. */
function movingMean(values, reach) {
  return values.map((value, index) => {
    const near = values
      .slice(Math.max(0, index - reach), index + reach + 1)
      .filter((y) => y !== null);
    return value === null ? null : sum(near) / near.length;
  });
}

function layoutOf(chart, shown) {
  const axis = {
    gridcolor: themed("--line"),
    zeroline: false,
    automargin: true,
    ticklabelstandoff: 6,
  };
  const within = (range) => (range ? { range: [...range], autorange: false } : { autorange: true });
  const lastStep = Math.max(1, ...shown.map((run) => run.lastStep));
  const curves = shown.map((run) => run.curves.get(chart.metric));
  const isSigned = curves.some((curve) => (curve.lows ?? curve.means).some((y) => y < 0));
  const warned = shown.flatMap((run) =>
    run.warnings.filter(({ metric }) => metric === chart.metric).map(({ step }) => ({ step, run })),
  );
  return {
    margin: { l: 44, r: 12, t: 6, b: 26 },
    font: { family: themed("--sans"), size: 11, color: themed("--faint") },
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    showlegend: false,
    hovermode: "x unified",
    // Any further, and a run that has ended would seem to have a value.
    hoverdistance: 10,
    hoverlabel: {
      bgcolor: themed("--card"),
      bordercolor: themed("--line"),
      font: { size: 12, color: themed("--text") },
      namelength: 40,
    },
    xaxis: {
      ...axis,
      ...within(view.steps),
      type: "linear",
      autorangeoptions: { include: [0, lastStep] },
      showgrid: false,
      hoverformat: ",d",
      spikecolor: themed("--faint"),
      spikethickness: -1,
      ...(lastStep < 8 ? { dtick: 1 } : { nticks: 7 }),
    },
    yaxis: {
      ...axis,
      ...within(chart.values),
      type: chart.isLog ? "log" : "linear",
      rangemode: isSigned ? "normal" : "nonnegative",
      nticks: 6,
      exponentformat: "e",
    },
    shapes: warned.map(({ step, run }) => ({
      type: "line",
      x0: step,
      x1: step,
      yref: "paper",
      y0: 0,
      y1: 1,
      line: { color: themed(isComparison ? run.colour : "--warning"), width: 1.5, dash: "dot" },
    })),
  };
}

function themed(variable) {
  return getComputedStyle(document.documentElement).getPropertyValue(variable).trim();
}

matchMedia("(prefers-color-scheme: dark)").addEventListener("change", redrawCharts);
