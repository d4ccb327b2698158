//! Runs a query that cannot be trusted.

use std::path::Path;
use std::time::{Duration, Instant};

use rusqlite::hooks::{AuthAction, AuthContext, Authorization};
use rusqlite::limits::Limit;
use rusqlite::types::ValueRef;
use rusqlite::{Connection, ErrorCode, OpenFlags};

use super::budget::Budget;
use super::compare::{Cell, Column};

/// SQLite checks the time only between functions, whose own time grows with their arguments.
const LONGEST_VALUE: i32 = 1_000_000;
const LONGEST_QUERY: i32 = 100_000;
const LONGEST_PATTERN: i32 = 1_000;
const OUT_OF_MEMORY: &str = "it needs more memory than reward.sql.max_memory_mb";

#[derive(Debug, Clone, Copy)]
pub struct Limits {
    pub time: Duration,
    pub rows: usize,
    pub bytes: usize,
}

/// The result's columns, or why there is no result.
pub fn run(database: &Path, sql: &str, limits: Limits) -> Result<Vec<Column>, String> {
    let budget = Budget::open(limits.bytes)?;
    let connection = open(database, Instant::now() + limits.time).map_err(explain)?;
    let mut statement = connection.prepare(sql).map_err(explain)?;
    let mut columns = vec![Column::new(); statement.column_count()];
    let mut rows = statement.query([]).map_err(explain)?;
    while let Some(row) = rows.next().map_err(explain)? {
        for (index, column) in columns.iter_mut().enumerate() {
            if column.len() == limits.rows {
                return Err("it returns more rows than reward.sql.max_rows".into());
            }
            let value = row.get_ref(index).map_err(explain)?;
            let length = match value {
                ValueRef::Text(bytes) | ValueRef::Blob(bytes) => bytes.len(),
                _ => 0,
            };
            if !budget.take(size_of::<Cell>() + length) {
                return Err(OUT_OF_MEMORY.into());
            }
            column.push(value.into());
        }
    }
    Ok(columns)
}

fn open(database: &Path, deadline: Instant) -> rusqlite::Result<Connection> {
    let flags = OpenFlags::SQLITE_OPEN_READ_ONLY | OpenFlags::SQLITE_OPEN_NO_MUTEX;
    let mut connection = Connection::open_with_flags(database, flags)?;
    // A sort that spilled to disk would escape the memory limit.
    connection.execute_batch("PRAGMA temp_store = MEMORY; PRAGMA query_only = ON")?;
    for (limit, value) in [
        (Limit::SQLITE_LIMIT_ATTACHED, 0),
        (Limit::SQLITE_LIMIT_WORKER_THREADS, 0),
        (Limit::SQLITE_LIMIT_LENGTH, LONGEST_VALUE),
        (Limit::SQLITE_LIMIT_SQL_LENGTH, LONGEST_QUERY),
        (Limit::SQLITE_LIMIT_LIKE_PATTERN_LENGTH, LONGEST_PATTERN),
    ] {
        connection.set_limit(limit, value)?;
    }
    connection.authorizer(Some(only_reading))?;
    connection.progress_handler(100, Some(move || Instant::now() > deadline))?;
    Ok(connection)
}

fn only_reading(context: AuthContext<'_>) -> Authorization {
    match context.action {
        AuthAction::Function { function_name: "load_extension" | "fts3_tokenizer" } => {
            Authorization::Deny
        }
        AuthAction::Select
        | AuthAction::Read { .. }
        | AuthAction::Recursive
        | AuthAction::Function { .. } => Authorization::Allow,
        _ => Authorization::Deny,
    }
}

fn explain(error: rusqlite::Error) -> String {
    match error.sqlite_error_code() {
        Some(ErrorCode::OperationInterrupted) => "it takes longer than reward.sql.timeout_s".into(),
        Some(ErrorCode::OutOfMemory) => OUT_OF_MEMORY.into(),
        _ => error.to_string(),
    }
}
