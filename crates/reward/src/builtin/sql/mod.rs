//! SQL-R1's reward: the model's query runs on a real database, and its rows are compared.

mod budget;
mod compare;
mod query;

use std::path::{self, Component, Path, PathBuf};

use ferl_base::{Error, Result};
use ferl_config::SqlSettings;
use ferl_plugins::seconds;
use regex::Captures;
use serde_json::Value;

use super::text::{collapse_spaces, last_capture, replace_each, strip};
#[cfg(test)]
pub use budget::install_allocator;

const UNUSABLE: f64 = -1.0;
const WRONG_ROWS: f64 = 0.0;
const RIGHT_ROWS: f64 = 6.0;
/// Characters of thought and answer that earn the whole length bonus.
const FULL_LENGTH: f64 = 2048.0;

pub struct SqlReward {
    folder: PathBuf,
    limits: query::Limits,
}

impl SqlReward {
    pub fn new(settings: &SqlSettings) -> Self {
        let folder = &settings.database_dir;
        Self {
            // An absolute path cannot be taken for one of SQLite's `file:` addresses.
            folder: path::absolute(folder).unwrap_or_else(|_| folder.clone()),
            limits: query::Limits {
                time: seconds(settings.timeout_s),
                rows: settings.max_rows,
                bytes: settings.max_memory_mb.saturating_mul(1_000_000),
            },
        }
    }

    pub fn check(&self) -> Result<()> {
        if self.folder.is_dir() {
            return Ok(());
        }
        Err(Error::new(
            "reward.sql.database_dir",
            format!("there is no folder {}", self.folder.display()),
            "set it to the folder that holds each database as ID/ID.sqlite",
        ))
    }

    /// The time that one sample's two queries may take.
    pub fn longest_s(&self) -> f64 {
        2.0 * self.limits.time.as_secs_f64()
    }

    /// An error is a fault in the ground truth or the database, never in the response.
    pub fn score(&self, solution: &str, truth: &Value) -> Result<f64, String> {
        let (Some(id), Some(gold)) = (truth["db_id"].as_str(), truth["sql"].as_str()) else {
            return Err(format!(
                "the ground truth is {truth}, but this scorer needs {{\"db_id\": ..., \"sql\": ...}}"
            ));
        };
        if strip(gold).is_empty() {
            return Err(super::truth::empty(truth));
        }
        let database = self.database(strip(&id.replace('\n', "")))?;
        let Some(response) = Response::parse(solution) else {
            return Ok(UNUSABLE);
        };
        let gold = rewrite(gold);
        let expected = query::run(&database, &gold, self.limits)
            .map_err(|cause| format!("the gold query fails on {}: {cause}", database.display()))?;
        let Ok(found) = query::run(&database, &rewrite(&response.sql), self.limits) else {
            return Ok(UNUSABLE);
        };
        let ordered = gold.to_lowercase().contains("order by");
        Ok(if compare::same_rows(&expected, &found, ordered) {
            RIGHT_ROWS + response.length_bonus()
        } else {
            WRONG_ROWS
        })
    }

    fn database(&self, id: &str) -> Result<PathBuf, String> {
        if !Path::new(id).components().eq([Component::Normal(id.as_ref())]) {
            return Err(format!("db_id {id:?} is not the plain name of a folder"));
        }
        let path = self.folder.join(id).join(format!("{id}.sqlite"));
        if !path.is_file() {
            return Err(format!("there is no database {}", path.display()));
        }
        Ok(path)
    }
}

/// The parts of a well-formed response.
struct Response<'a> {
    thought: &'a str,
    answer: &'a str,
    sql: String,
}

impl<'a> Response<'a> {
    fn parse(solution: &'a str) -> Option<Self> {
        let header = solution
            .split_once("Assistant:")
            .or_else(|| solution.split_once("<|im_start|>assistant"));
        let reply = header.map_or(solution, |(_, reply)| reply);
        let tags = ["<think>", "</think>", "<answer>", "</answer>"];
        if tags.iter().any(|tag| reply.matches(tag).count() != 1) {
            return None;
        }
        let parts = regex!("(?s)<think>(.*)</think>.*<answer>(.*)</answer>").captures(reply)?;
        let (_, parts) = parts.extract();
        let [thought, answer] = parts.map(strip);
        let sql = collapse_spaces(last_capture(regex!("(?s)```sql(.*?)```"), answer)?);
        (!sql.is_empty()).then_some(Self { thought, answer, sql })
    }

    /// Favours long reasoning, and an answer that is mostly SQL.
    fn length_bonus(&self) -> f64 {
        let [thought, answer, sql] =
            [self.thought, self.answer, &self.sql].map(|text| text.chars().count() as f64);
        0.5 * ((thought + answer) / FULL_LENGTH).min(1.0) + sql / answer
    }
}

/// What SQL-R1 does to both queries before it runs them.
fn rewrite(sql: &str) -> String {
    let sql = replace_each(&collapse_spaces(sql), &[("> =", ">="), ("< =", "<="), ("! =", "!=")]);
    let sql = regex!(r"(?i)year ?\( ?curdate ?\( ?\) ?\) ?").replace_all(&sql, "2020");
    // Quoted text is matched only so that a DISTINCT inside it is passed over.
    let quoted_or_distinct =
        regex!(r#"('[^']*'|"[^"]*"|`[^`]*`|\[[^\]]*\]|/\*.*?\*/)|(?i:\bdistinct\b)"#);
    let keep_quoted =
        |found: &Captures<'_>| found.get(1).map_or("", |text| text.as_str()).to_owned();
    quoted_or_distinct.replace_all(&sql, keep_quoted).into_owned()
}
