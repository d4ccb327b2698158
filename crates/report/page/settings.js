// The runs' settings, side by side.

function settingsSection() {
  const known = runs.filter((run) => run.settings.size > 0);
  if (known.length === 0) return null;
  const keys = allKeys((run) => run.settings);
  const differs = (key) => new Set(known.map((run) => run.settings.get(key))).size > 1;
  const differing = keys.filter(differs);

  const body = el("tbody");
  const search = searchBox("Search settings", () => show());
  const scopes = [
    `${count(differing.length, "setting")} that differ${differing.length === 1 ? "s" : ""}`,
    `All ${keys.length}`,
  ];
  const scope = known.length > 1 && choice("Settings to show", scopes, () => show());
  const show = () => {
    const word = search.value.trim().toLowerCase();
    const rows = (scope && scope.selectedIndex === 0 ? differing : keys).filter((key) =>
      key.toLowerCase().includes(word),
    );
    const cells = (key) => known.map((run) => el("td", settingText(run.settings.get(key))));
    fill(
      body,
      rows.map((key) =>
        el(differs(key) ? "tr.differs" : "tr", el("th", { scope: "row" }, key), cells(key)),
      ),
    );
  };
  show();
  const head =
    isComparison &&
    el(
      "thead",
      el(
        "tr",
        el("td"),
        known.map((run) => el("th", runLabel(run))),
      ),
    );
  return section(
    "settings",
    "Settings",
    [scope, search],
    el(".card.scrolls", { tabIndex: 0 }, el("table.settings", head, body)),
  );
}

/** JSON writes 1e-6 but 0.00002, and learning rates are easier to compare in one form. */
function settingText(value) {
  if (value === undefined) return el("span.note", "absent");
  return /^0\.0000\d+$/.test(value) ? Number(value).toExponential() : value;
}
