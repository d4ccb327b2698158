use rusqlite::Connection;
use serde_json::json;

use super::*;

const NAMES: &str = "SELECT name FROM item";
const COUNTING: &str = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n)";

struct Shop {
    folder: TempDir,
    settings: Settings,
}

impl Shop {
    fn new() -> Self {
        crate::builtin::sql::install_allocator().unwrap();
        let folder = tempfile::tempdir().unwrap();
        fs::create_dir(folder.path().join("shop")).unwrap();
        let tables = "CREATE TABLE item (name TEXT, price INTEGER); INSERT INTO item VALUES
            ('tea', 4), ('jam', 9), ('tea', 4), ('a distinct one', NULL)";
        Connection::open(folder.path().join("shop/shop.sqlite"))
            .unwrap()
            .execute_batch(tables)
            .unwrap();
        let mut settings = Settings::default();
        settings.reward.sql.database_dir = folder.path().into();
        Self { folder, settings }
    }

    fn score(&self, samples: impl IntoIterator<Item = RewardInput>) -> Vec<Outcome> {
        let mut scorer = start(&self.settings).unwrap();
        scorer.check_source("synsql", "row 1").unwrap();
        score(&mut scorer, samples)
    }

    /// Each case is a gold query, the model's, and the score without its length bonus.
    #[track_caller]
    fn check(&self, cases: &[(&str, &str, f64)]) {
        let outcomes = self.score(cases.iter().map(|(gold, sql, _)| asking(gold, &reply(sql))));
        for (case, outcome) in cases.iter().zip(outcomes) {
            assert_eq!(outcome.map(|reward| reward.value.min(6.0)), Ok(case.2), "{case:?}");
        }
    }
}

fn reply(sql: &str) -> String {
    format!("<think> why </think>\n<answer>\n```sql\n{sql}\n```\n</answer>")
}

fn asking(gold: &str, solution: &str) -> RewardInput {
    sample("synsql_train", solution, json!({"db_id": "shop\n", "sql": gold}))
}

#[test]
fn format_and_length_are_scored_as_in_sql_r1() {
    let good = reply("SELECT name\n  FROM item");
    let prompt = "Use <think> </think> and <answer> </answer>.";
    // The thought has 3 characters, the answer 34, and the query 21 once its spaces are collapsed.
    let full = 6.0 + (0.5 * 37.0 / 2048.0 + 21.0 / 34.0);
    let cases = [
        (good.clone(), full),
        (format!("{prompt} Assistant: {good}"), full),
        (format!("{prompt}<|im_start|>assistant\n{good}<|im_end|>"), full),
        (good.replace("why", &"é".repeat(3000)), 6.0 + (0.5 + 21.0 / 34.0)),
        (format!("{good}</answer>"), -1.0),
        (good.replace("```sql", "```"), -1.0),
        (format!("<answer>```sql {NAMES}```</answer><think></think>"), -1.0),
        (reply(""), -1.0),
    ];
    let outcomes = Shop::new().score(cases.iter().map(|(text, _)| asking(NAMES, text)));
    assert_eq!(values(&outcomes), cases.map(|(_, score)| Ok(score)));
}

#[test]
fn rows_are_compared_as_multisets_under_any_column_order() {
    let sorted = "SELECT name, price FROM item ORDER\nBY price";
    Shop::new().check(&[
        ("SELECT * FROM item", "SELECT price * 1.0, name FROM item ORDER BY 1;", 6.0),
        (sorted, "SELECT price, name FROM item ORDER BY price", 6.0),
        (sorted, "SELECT name, price FROM item ORDER BY price DESC", 0.0),
        (NAMES, "SELECT DISTINCT name FROM item", 6.0),
        (NAMES, "SELECT name FROM item GROUP BY name", 0.0),
        (NAMES, "SELECT name, name FROM item", 0.0),
        ("SELECT 1", "SELECT count(Distinct name) FROM item WHERE name = 'a distinct one'", 6.0),
        ("SELECT 9", "SELECT price FROM item WHERE price > = 9 AND name = \"jam\"", 6.0),
        ("SELECT 2020", "SELECT YEAR(CURDATE())", 6.0),
        ("SELECT 3", "SELECT sqrt(max(price)) FROM item", 6.0),
        ("SELECT 3", "SELECT value FROM json_each('[3]')", 6.0),
        ("SELECT 3", "SELECT '3'", 0.0),
        ("SELECT 1 WHERE 0", "SELECT 1, 2 WHERE 0", 6.0),
        (NAMES, "SELECT colour FROM item", -1.0),
    ]);
}

#[test]
fn the_models_query_can_only_read() {
    let shop = Shop::new();
    let database = shop.folder.path().join("shop/shop.sqlite");
    let before = fs::read(&database).unwrap();
    let other = shop.folder.path().join("other.sqlite");
    let attempts = [
        "DELETE FROM item",
        "DROP TABLE item",
        "CREATE TEMP TABLE t AS SELECT 1",
        "SELECT name FROM item; DELETE FROM item",
        "PRAGMA query_only = OFF",
        "SELECT * FROM pragma_database_list",
        "SELECT load_extension('none')",
        &format!("ATTACH '{}' AS other", other.display()),
        &format!("VACUUM INTO '{}'", other.display()),
    ];
    shop.check(&attempts.map(|sql| (NAMES, sql, -1.0)));
    assert_eq!(fs::read(&database).unwrap(), before);
    assert!(!other.exists());
}

#[test]
fn each_limit_stops_a_query_and_spares_its_neighbours() {
    let sorting = format!(
        "{COUNTING} SELECT count(*) FROM (SELECT * FROM (SELECT i FROM n LIMIT 20000) GROUP BY zeroblob(100) || i)"
    );
    let cases = [
        (format!("{COUNTING} SELECT max(i) FROM n"), "timeout_s"),
        (format!("{COUNTING} SELECT i FROM n"), "max_rows"),
        (format!("{COUNTING} SELECT zeroblob(900000) FROM n"), "max_memory_mb"),
        (format!("{COUNTING} SELECT i FROM n ORDER BY randomblob(900000)"), "max_memory_mb"),
        ("SELECT randomblob(1000000000)".into(), "too big"),
    ];
    let mut shop = Shop::new();
    let limits = &mut shop.settings.reward.sql;
    (limits.timeout_s, limits.max_rows, limits.max_memory_mb) = (2.0, 1000, 20);
    for (sql, limit) in &cases {
        // As the gold query it shows which limit it met.
        let samples = [
            asking(sql, &reply(NAMES)),
            asking(NAMES, &reply(sql)),
            asking("SELECT 20000", &reply(&sorting)),
        ];
        let outcomes = shop.score(samples);
        assert_mentions(outcomes[0].as_ref().unwrap_err(), &[limit]);
        assert_eq!(outcomes[1].as_ref().unwrap().value, -1.0, "{sql}");
        assert!(outcomes[2].as_ref().unwrap().value > 6.0, "{sql}");
    }
}

#[test]
fn a_fault_in_the_ground_truth_is_not_a_match() {
    let with = |truth| sample("synsql", &reply(NAMES), truth);
    let mut shop = Shop::new();
    let outcomes = shop.score([
        asking("SELECT colour FROM item", &reply(NAMES)),
        with(json!({"db_id": "absent", "sql": NAMES})),
        with(json!(NAMES)),
    ]);
    assert_eq!(values(&outcomes), [Err(FailureKind::Skipped); 3]);
    assert_mentions(outcomes[0].as_ref().unwrap_err(), &["gold query", "colour"]);

    // The absolute id would reach the real database from any folder.
    let outside = shop.folder.path().join("shop/shop");
    shop.settings.reward.sql.database_dir.push("shop");
    let ids = [outside.to_str().unwrap(), "../shop", "..", ".", ""];
    for outcome in shop.score(ids.map(|id| with(json!({"db_id": id, "sql": NAMES})))) {
        assert_mentions(outcome.unwrap_err(), &["plain name"]);
    }
}
