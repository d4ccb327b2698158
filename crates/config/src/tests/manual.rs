//! Writes `docs/settings.md` and the end of `docs/verl.md` from the fields, tables and recipes.

use std::fs;

use serde_json::Value;

use crate::keys::{Tables, Vocabulary, head};
use crate::schema::{Field, pick, within};
use crate::sources::RECIPES;
use crate::{Command, Settings, SftSettings};

const DOCS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs");
const REGENERATE: &str = "FERL_WRITE_DOCS=1 cargo test --release -p ferl-config manual";

#[test]
fn the_settings_page_is_up_to_date() {
    assert_current("settings.md", &settings_page());
}

#[test]
fn the_refused_keys_are_up_to_date() {
    let mark = format!("<!-- The rest is generated from crates/config by `{REGENERATE}`. -->");
    let stored = fs::read_to_string(format!("{DOCS}/verl.md")).unwrap();
    let (by_hand, _) = stored.split_once(&mark).expect("the mark is in the page");
    let blocks = [
        format!("{by_hand}{mark}"),
        "### In `ferl train` and `ferl eval`".into(),
        refused_keys(&Settings::vocabulary()),
        "### In `ferl sft`".into(),
        refused_keys(&SftSettings::vocabulary()),
    ];
    assert_current("verl.md", &(blocks.join("\n\n") + "\n"));
}

fn assert_current(name: &str, page: &str) {
    let path = format!("{DOCS}/{name}");
    if std::env::var_os("FERL_WRITE_DOCS").is_some() {
        fs::write(&path, page).unwrap();
    }
    assert!(
        fs::read_to_string(path).is_ok_and(|stored| stored == page),
        "docs/{name} is stale; regenerate it with `{REGENERATE}`"
    );
}

fn settings_page() -> String {
    let (train, sft) = (Settings::vocabulary(), SftSettings::vocabulary());
    let mut blocks = vec![
        format!("<!-- Generated from crates/config by `{REGENERATE}`. -->"),
        include_str!("manual.md").trim_end().to_owned(),
    ];
    blocks.extend(RECIPES.iter().map(|(name, text)| format!("### `{name}`\n\n```yaml\n{text}```")));
    blocks.push("## Keys of `ferl train` and `ferl eval`".into());
    // The critic's model and optimiser would only repeat the actor's rows.
    blocks.extend(sections(
        &train,
        &[("critic.model", "model"), ("critic.optim", "actor.optim")],
        &train,
    ));
    blocks.extend(other_keys(&train));
    blocks.push("## Keys of `ferl sft`".into());
    blocks.extend(sections(&sft, &[("model", "model"), ("optim", "actor.optim")], &train));
    blocks.extend(other_keys(&sft));
    blocks.join("\n\n") + "\n"
}

/// A table for each top-level section. Each of `copies` is a section that repeats one of `train`.
fn sections(vocabulary: &Vocabulary, copies: &[(&str, &str)], train: &Vocabulary) -> Vec<String> {
    let is_repeat = |field: &Field| {
        let original = |(copy, original): &(&str, &str)| {
            Some(format!("{original}.{}", within(copy, &field.key)?))
        };
        copies
            .iter()
            .find_map(original)
            .is_some_and(|key| default(train, &key) == default(vocabulary, &field.key))
    };
    let mut blocks = Vec::new();
    for fields in vocabulary.fields.chunk_by(|a, b| head(&a.key) == head(&b.key)) {
        let section = head(&fields[0].key);
        blocks.push(format!("### `{section}`"));
        let notes: Vec<String> = copies
            .iter()
            .filter(|(copy, _)| head(copy) == section)
            .map(|(copy, original)| {
                format!("`{copy}` has the same keys as `{original}` in `ferl train`.")
            })
            .collect();
        let rows: Vec<_> = fields
            .iter()
            .filter(|field| !is_repeat(field))
            .map(|field| row(vocabulary, field))
            .collect();
        blocks.extend((!notes.is_empty()).then(|| notes.join(" ")));
        blocks.extend(
            (!rows.is_empty()).then(|| table(["Key", "Default", "Values", "Meaning"], rows)),
        );
    }
    blocks
}

fn row(vocabulary: &Vocabulary, field: &Field) -> [String; 4] {
    [code(&field.key), default(vocabulary, &field.key), field.values(), field.doc.clone()]
}

fn default(vocabulary: &Vocabulary, key: &str) -> String {
    let derived = vocabulary.tables.derived.iter().find(|(derived, _)| *derived == key);
    match (derived, pick(&vocabulary.defaults, key).unwrap()) {
        (Some((_, text)), _) => code(text),
        (_, Value::Null) => "unset".into(),
        (_, Value::String(text)) if text.is_empty() => "required".into(),
        (_, Value::String(text)) => code(text),
        (_, value) => code(&value.to_string().replace('"', "")),
    }
}

fn other_keys(vocabulary: &Vocabulary) -> Vec<String> {
    let tables = vocabulary.tables;
    let renames = vocabulary.renames.iter().map(|rename| match rename.is_switch {
        true => [code(&format!("{}=true", rename.old)), code(&format!("{}=1", rename.new))],
        false => [code(&rename.old), code(&rename.new)],
    });
    let inert =
        tables.inert_groups().map(|group| [group.reason.to_owned(), list(tables, group.keys)]);
    let older_defaults = tables.older_defaults.iter().map(|(mark, defaults)| {
        let defaults = Vec::from_iter(defaults.iter().map(|default| code(default))).join(", ");
        format!("`{mark}` also brings the defaults of the trainer that had this key: {defaults}.")
    });
    let mut blocks =
        vec!["### Older names".into(), table(["Old key or section", "Read as"], renames)];
    blocks.extend(older_defaults);
    blocks.extend([
        "### Keys with no effect".into(),
        legend(tables),
        table(["Why", "Keys"], inert),
    ]);
    blocks
}

/// The places that are too long to repeat in each row, and the words that stand for them.
const ABRIDGED: [(&str, &str); 2] = [("@engine", "ENGINE"), ("@server", "SERVER")];

fn legend(tables: &Tables) -> String {
    let known = ABRIDGED.iter().filter(|(place, _)| tables.placed(place) != *place);
    let sentences = known.map(|(place, word)| format!("`{word}` is `{}`.", tables.placed(place)));
    Vec::from_iter(sentences).join(" ")
}

fn refused_keys(vocabulary: &Vocabulary) -> String {
    let rows = vocabulary.tables.refused_groups().map(|group| {
        let instead = group.instead.map_or(String::new(), |instead| format!(": {instead}"));
        [format!("{}{instead}", group.feature), list(vocabulary.tables, group.keys)]
    });
    format!("{}\n\n{}", legend(vocabulary.tables), table(["ferl does not offer", "Keys"], rows))
}

fn list(tables: &Tables, patterns: &[&str]) -> String {
    let abridge = |pattern: &str| {
        ABRIDGED.iter().fold(pattern.to_owned(), |text, (place, word)| text.replace(place, word))
    };
    let placed = patterns.iter().map(|pattern| code(&tables.placed(&abridge(pattern))));
    placed.collect::<Vec<_>>().join("<br>")
}

fn table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    let line = |cells: [String; N]| {
        format!("| {} |", cells.map(|cell| cell.replace('|', r"\|")).join(" | "))
    };
    let top = [header.map(str::to_owned), [(); N].map(|()| "---".to_owned())];
    top.into_iter().chain(rows).map(line).collect::<Vec<_>>().join("\n")
}

fn code(text: &str) -> String {
    format!("`{text}`")
}
