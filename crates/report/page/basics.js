// The report's data, and the small parts that every section is made of.

const report = JSON.parse(document.getElementById("data").textContent);
const runs = report.runs;
const isComparison = runs.length > 1;

const COLOURS = 8;
runs.forEach((run, index) => {
  run.colour = `--run-${index % COLOURS}`;
  run.dash = ["solid", "dash", "dot"][Math.floor(index / COLOURS) % 3];
  run.isShown = true;
  // A metric's name is the user's, and may be `constructor`.
  run.curves = new Map(Object.entries(run.curves));
  run.settings = new Map(Object.entries(run.settings));
});

/** The only way that anything enters the page. A string becomes a text node, never markup. */
function el(tagAndClasses, ...children) {
  const [tag, ...classes] = tagAndClasses.split(".");
  const element = document.createElement(tag || "div");
  element.classList.add(...classes);
  for (const child of children.flat(Infinity)) {
    if (child instanceof Node || typeof child === "string") element.append(child);
    else if (child) Object.assign(element, child);
  }
  return element;
}

function fill(element, ...children) {
  element.replaceChildren(...el("", children).childNodes);
}

function section(id, title, controls, ...children) {
  return el("section", { id }, el("header", el("h2", title), el(".controls", controls)), children);
}

function swatch(colour) {
  const element = el("span.swatch");
  element.style.background = `var(${colour})`;
  return element;
}

function runLabel(run) {
  return el("span.run-label", swatch(run.colour), run.name);
}

function searchBox(label, oninput) {
  return el("input", { type: "search", placeholder: label, ariaLabel: label, oninput });
}

function choice(label, names, onchange) {
  return el(
    "select",
    { ariaLabel: label, onchange },
    names.map((name) => el("option", name)),
  );
}

/** Fills `container` with the first `batch` items, and a button for the next. */
function fillInBatches(container, items, batch, draw) {
  container.replaceChildren();
  const add = (start) => {
    container.append(...items.slice(start, start + batch).map(draw));
    const left = items.length - start - batch;
    if (left <= 0) return;
    const more = el("button.more", `Show more (${whole(left)} left)`);
    more.onclick = () => {
      more.remove();
      add(start + batch);
    };
    container.append(more);
  };
  add(0);
}

/** Without repeats, over all runs. */
function allKeys(pick) {
  return [...new Set(runs.flatMap((run) => [...pick(run).keys()]))];
}

function sum(values) {
  return values.reduce((total, value) => total + value, 0);
}

function whole(value) {
  return Math.round(value).toLocaleString("en-US");
}

function count(value, noun) {
  return `${whole(value)} ${noun}${value === 1 ? "" : "s"}`;
}

/** About three digits, and never a false 0. */
function number(value) {
  const size = Math.abs(value);
  if (size !== 0 && (size < 1e-3 || size >= 1e9)) return value.toExponential(1);
  return size >= 100 ? whole(value) : String(Number(value.toPrecision(3)));
}

function duration(seconds) {
  if (seconds < 60) return `${number(seconds)} s`;
  const [s, min, h] = [1, 60, 3600].map((unit) => Math.round(seconds / unit));
  if (s < 3600) return `${Math.floor(s / 60)} min ${s % 60} s`;
  if (min < 2880) return `${Math.floor(min / 60)} h ${min % 60} min`;
  return `${Math.floor(h / 24)} d ${h % 24} h`;
}
