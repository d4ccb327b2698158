//! VAGEN's YAML lists of environments, as one row for each seed.

use std::collections::HashMap;
use std::fs;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use ferl_base::{Error, IoContext, Problems, Purpose, Result, Stream};
use ferl_config::{GYM_AGENT, read_yaml};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use super::{READ, Row, RowSource, Starts, fingerprint};

/// The most rows of one entry.
const MAX_ROWS: usize = 1_000_000;
/// Unless an entry chooses its seeds, training has those below this and validation as many above.
const SEEDS_OF_A_SPLIT: i64 = 1 << 30;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Split {
    Training,
    Validation,
}

/// An item of VAGEN Lite's `envs`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct LiteEntry {
    name: String,
    n_envs: usize,
    data_source: Option<String>,
    config: Option<Map<String, Value>>,
    #[serde(default)]
    seed: Value,
    seed_list: Option<Vec<i64>>,
    max_turns: Option<usize>,
    response_length_per_turn: Option<usize>,
}

/// A section of VAGEN Classic's file, which describes both splits.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ClassicEntry {
    env_name: String,
    env_config: Option<Map<String, Value>>,
    train_size: Option<usize>,
    test_size: Option<usize>,
}

struct Entry {
    location: String,
    /// All columns but the seed.
    row: Row,
    seeds: Vec<i64>,
}

struct Environments {
    entries: Vec<Entry>,
    starts: Starts,
}

/// Whether the file's name says that it is for [`open_environments`].
pub fn lists_environments(path: &Path) -> bool {
    path.extension().is_some_and(|ending| ending == "yaml" || ending == "yml")
}

/// The rows have the columns of VAGEN Lite's dataset, whichever form the files have.
pub fn open_environments(
    paths: &[PathBuf],
    split: Split,
    base_seed: u64,
) -> Result<Box<dyn RowSource>> {
    let random = Stream::new(base_seed, Purpose::EnvironmentSeeds).child(split as u64);
    let mut problems = Problems::default();
    let files = (0..)
        .zip(paths)
        .filter_map(|(index, path)| problems.check(read_file(path, split, random.child(index))));
    let entries = Vec::from_iter(files.flatten().filter(|entry| !entry.seeds.is_empty()));
    problems.finish()?;
    let starts = Starts::of(entries.iter().map(|entry| entry.seeds.len()));
    Ok(Box::new(Environments { entries, starts }))
}

fn read_file(path: &Path, split: Split, mut random: Stream) -> Result<Vec<Entry>> {
    let refuse = |cause: &str, remedy: &str| Err(Error::new(path.display(), cause, remedy));
    if !lists_environments(path) {
        let remedy = "give only YAML files, or write the environments as rows";
        return refuse("is given together with a YAML list of environments", remedy);
    }
    let text = fs::read_to_string(path).at(path, READ)?;
    let document = read_yaml(path, text.trim_start_matches('\u{feff}'), &|_, _| false)?;
    if document.to_string().contains("${") {
        return refuse(
            "has a `${...}` reference, which ferl does not follow here",
            "write the value",
        );
    }
    let mut sections = document.as_object().cloned().unwrap_or_default();
    let place = |name: String| format!("{}, {name}", path.display());
    let mut problems = Problems::default();
    let entries: Vec<_> = if let Some(envs) = sections.get("envs") {
        let items = (1..).zip(envs.as_array().into_iter().flatten());
        let entry = |(number, item)| {
            lite_entry(place(format!("entry {number}")), item, split, random.child(number))
        };
        items.map(entry).collect()
    } else {
        // Classic's tool writes Parquet files to these.
        sections.retain(|name, _| !["train_path", "test_path"].contains(&name.as_str()));
        if let Some(seed) = sections.shift_remove("seed") {
            random = random.child(typed(&place("seed".into()), &seed)?);
        }
        let entry = |(index, (name, section)): (_, (String, Value))| {
            classic_entry(place(name), &section, split, random.child(index))
        };
        (0..).zip(sections).map(entry).collect()
    };
    if entries.is_empty() {
        return refuse("lists no environments", "write `envs: [{name: Sokoban, n_envs: 100}]`");
    }
    let entries = entries.into_iter().filter_map(|entry| problems.check(entry)).collect();
    problems.finish().map(|()| entries)
}

fn typed<T: DeserializeOwned>(location: &str, value: &Value) -> Result<T> {
    let remedy = "correct it; docs/vagen.md lists the keys of an entry";
    T::deserialize(value).map_err(|error| Error::new(location, error.to_string(), remedy))
}

fn lite_entry(location: String, item: &Value, split: Split, random: Stream) -> Result<Entry> {
    let entry: LiteEntry = typed(&location, item)?;
    let refuse = |cause: String, remedy: &str| Err(Error::new(&location, cause, remedy));
    let count = check_count(&location, entry.n_envs)?;
    let rule: Vec<i64> = match &entry.seed {
        Value::Null => vec![0],
        Value::Number(_) => vec![typed(&location, &entry.seed)?],
        list => typed(&location, list)?,
    };
    let size = |low: i64, high: i64| (i128::from(high) - i128::from(low) + 1).max(0);
    let seeds = match (&entry.seed_list, &rule[..]) {
        (Some(list), _) if list.len() >= count => list[..count].to_vec(),
        (Some(list), _) => {
            let cause = format!("`seed_list` has {} seeds, and `n_envs` is {count}", list.len());
            return refuse(cause, "add seeds, or lower `n_envs`");
        }
        (None, &[key]) => draw(split.seeds(), 1, count, random.child(key as u64)),
        (None, &[low, high] | &[low, high, _]) if !(1..=1 << 32).contains(&size(low, high)) => {
            let cause = format!("`seed` goes from {low} to {high}");
            return refuse(cause, "put the lower bound first, and span at most 2^32 values");
        }
        (None, &[low, high]) => (0..count as u64)
            .map(|index| low + random.below(index, size(low, high) as usize) as i64)
            .collect(),
        (None, &[low, high, copies]) if size(low, high) * i128::from(copies) >= count as i128 => {
            draw(low..=high, (copies.max(1) as usize).min(count), count, random)
        }
        (None, [_, _, _]) => {
            let cause =
                format!("`seed` is {rule:?}, which gives fewer than the {count} of `n_envs`");
            return refuse(cause, "widen the range, or allow each seed more often");
        }
        _ => {
            let cause = format!("`seed` is {rule:?}");
            return refuse(cause, "write [KEY], [LOW, HIGH] or [LOW, HIGH, COPIES]");
        }
    };
    let source = entry.data_source.as_deref().unwrap_or("default");
    let mut row = columns(&entry.name, entry.config, source);
    row.insert("max_turns".into(), entry.max_turns.unwrap_or(1).into());
    row.insert("response_length_per_turn".into(), json!(entry.response_length_per_turn));
    Ok(Entry { location, row, seeds })
}

fn classic_entry(location: String, section: &Value, split: Split, random: Stream) -> Result<Entry> {
    let ClassicEntry { env_name, env_config, train_size, test_size } = typed(&location, section)?;
    let size = if split == Split::Training { train_size } else { test_size };
    let seeds = draw(split.seeds(), 1, check_count(&location, size.unwrap_or(100))?, random);
    Ok(Entry { location, row: columns(&env_name, env_config, &env_name), seeds })
}

fn columns(name: &str, config: Option<Map<String, Value>>, data_source: &str) -> Row {
    Row::from_iter([
        ("env_name".into(), name.into()),
        ("config".into(), config.unwrap_or_default().into()),
        ("data_source".into(), data_source.into()),
        ("agent_name".into(), GYM_AGENT.into()),
    ])
}

fn check_count(location: &str, count: usize) -> Result<usize> {
    if count <= MAX_ROWS {
        return Ok(count);
    }
    let cause = format!("asks for {count} rows, and an entry may have {MAX_ROWS}");
    Err(Error::new(location, cause, "ask for fewer, or repeat the entry"))
}

impl Split {
    fn seeds(self) -> RangeInclusive<i64> {
        let first = SEEDS_OF_A_SPLIT * self as i64;
        first..=first + SEEDS_OF_A_SPLIT - 1
    }
}

/// The first `count` of a shuffled deck that holds each of `seeds` `copies` times. It is a
/// Fisher-Yates shuffle that stores only the places which have changed.
fn draw(seeds: RangeInclusive<i64>, copies: usize, count: usize, random: Stream) -> Vec<i64> {
    let values = seeds.end().abs_diff(*seeds.start()) as usize + 1;
    let mut moved = HashMap::new();
    let next = |top: usize| {
        let place = top + random.below(top as u64, values * copies - top);
        let replacement = moved.get(&top).copied().unwrap_or(top);
        let card = moved.insert(place, replacement).unwrap_or(place);
        seeds.start() + (card % values) as i64
    };
    (0..count).map(next).collect()
}

impl RowSource for Environments {
    fn len(&self) -> usize {
        self.starts.total()
    }

    fn rows(&self, indices: &[usize]) -> Result<Vec<Row>> {
        let row = |&index: &usize| {
            let (entry, within) = self.starts.find(index);
            let Entry { row, seeds, .. } = &self.entries[entry];
            row.clone().into_iter().chain([("seed".into(), seeds[within].into())]).collect()
        };
        Ok(indices.iter().map(row).collect())
    }

    fn is_generated(&self) -> bool {
        true
    }

    fn locate(&self, index: usize) -> String {
        let (entry, within) = self.starts.find(index);
        format!("{}, seed {}", self.entries[entry].location, self.entries[entry].seeds[within])
    }

    fn fingerprint(&self) -> u32 {
        fingerprint::of_numbers(self.entries.iter().flat_map(|Entry { row, seeds, .. }| {
            let columns = fingerprint::of_rows(std::slice::from_ref(row));
            seeds.iter().map(|&seed| seed as u64).chain([columns.into()])
        }))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use proptest::prelude::*;

    use super::*;
    use crate::testing::assert_mentions;

    fn rows(text: &str, split: Split, base_seed: u64) -> Result<Vec<Row>> {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("envs.yaml");
        fs::write(&path, text).unwrap();
        let source = open_environments(&[path], split, base_seed)?;
        source.rows(&Vec::from_iter(0..source.len()))
    }

    fn seeds(text: &str, split: Split, base_seed: u64) -> Vec<i64> {
        let rows = rows(text, split, base_seed).unwrap();
        rows.iter().map(|row| row["seed"].as_i64().unwrap()).collect()
    }

    fn lite(keys: &str) -> String {
        format!("envs: [{{name: Maze, {keys}}}]")
    }

    #[test]
    fn seeds_that_ferl_chooses_are_distinct_and_no_split_has_the_others() {
        let classic = "a: {env_name: maze, env_config: {size: 3}, train_size: 900, test_size: 900}";
        for text in [classic, &lite("n_envs: 900")] {
            let draws = [(Split::Training, 0), (Split::Validation, 0), (Split::Training, 1)];
            let [training, validation, other] = draws.map(|(split, base)| seeds(text, split, base));
            assert_eq!(HashSet::<_>::from_iter(training.iter().chain(&other)).len(), 1800);
            assert!(training.iter().max() < validation.iter().min());
            assert!(validation.len() == 900 && validation.iter().all(|&seed| seed < 1 << 31));
            assert_eq!(training, seeds(text, Split::Training, 0));
        }
    }

    #[test]
    fn lites_rules_for_seeds_hold() {
        let sorted = |keys: &str| {
            let mut seeds = seeds(&lite(keys), Split::Validation, 0);
            seeds.sort_unstable();
            seeds
        };
        assert_eq!(sorted("n_envs: 6, seed: [4, 6, 2]"), [4, 4, 5, 5, 6, 6]);
        assert_eq!(sorted("n_envs: 2, seed_list: [9, 7]"), [7, 9]);
        assert_eq!(sorted("n_envs: 2, seed_list: [9, 7, 1], seed: [1, 2]"), [7, 9]);
        let mut drawn = sorted("n_envs: 60, seed: [4, 6]");
        drawn.dedup();
        assert_eq!(drawn, [4, 5, 6]);
    }

    #[test]
    fn a_wrong_entry_is_named_with_its_cause() {
        for (text, expected) in [
            (lite("n_envs: 7, seed: [4, 6, 2]"), "fewer than the 7"),
            (lite("n_envs: 1, seed: [6, 4]"), "lower bound first"),
            (lite("n_envs: 3, seed_list: [1]"), "entry 1: `seed_list` has 1"),
            (lite("n_envs: 1, max_turn: 3"), "unknown field `max_turn`"),
            (lite("n_envs: 99999999999"), "may have 1000000"),
            (lite("n_envs: 1, config: {url: '${oc.env:URL}'}"), "reference"),
            ("first: {name: Maze}".into(), "first: unknown field `name`"),
            ("- name: Maze".into(), "lists no environments"),
        ] {
            assert_mentions(rows(&text, Split::Training, 0), expected);
        }
    }

    proptest! {
        #[test]
        fn any_rule_gives_seeds_within_its_range_or_an_error(
            rule in prop::collection::vec(prop_oneof![-3..9i64, Just(i64::MAX), Just(i64::MIN)], 0..5),
            count in 0..20usize,
        ) {
            let item = json!({"name": "Maze", "n_envs": count, "seed": rule});
            let random = Stream::new(0, Purpose::EnvironmentSeeds);
            if let Ok(Entry { seeds, .. }) = lite_entry("entry".into(), &item, Split::Training, random) {
                prop_assert_eq!(seeds.len(), count);
                prop_assert!(rule.len() == 1 || seeds.iter().all(|seed| (rule[0]..=rule[1]).contains(seed)));
            }
        }
    }
}
