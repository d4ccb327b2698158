//! GSM8K, from its published form to verl's.

use std::fs::{self, Permissions};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use arrow_array::builder::{ListBuilder, StringBuilder, StructBuilder};
use arrow_array::{ArrayRef, Int64Array, RecordBatch, StringArray, StructArray};
use arrow_schema::{DataType, Field};
use ferl_base::{Error, IoContext, Result};
use parquet::arrow::ArrowWriter;
use parquet::basic::Compression;
use parquet::file::properties::WriterProperties;

use crate::columns::Record;
use crate::open_files;
use crate::table::Table;

const INSTRUCTION: &str =
    "Work it out step by step, and end with \"#### answer\", where answer is the final number.";

struct Exercise {
    question: String,
    solution: String,
    answer: String,
}

/// Writes the rows of `inputs`, which have a `question` and an `answer`, to one Parquet file.
/// `split` is recorded in `extra_info`. Returns the number of rows.
///
/// The file appears whole or not at all.
pub fn convert(inputs: &[PathBuf], split: &str, output: &Path) -> Result<usize> {
    let table = Table::new(open_files(inputs, &[])?, None, None)?;
    if let Ok(target) = fs::canonicalize(output)
        && inputs.iter().any(|input| fs::canonicalize(input).is_ok_and(|input| input == target))
    {
        return Err(Error::new(
            output.display(),
            "is both an input and the output",
            "write to another folder",
        ));
    }
    let exercises = table.get(&Vec::from_iter(0..table.len()), read_exercise)?;
    let bytes =
        encode(&exercises, split).map_err(|error| Error::internal(output.display(), error))?;
    write_atomically(output, &bytes).at(output, "write the dataset")?;
    Ok(exercises.len())
}

fn read_exercise(record: &Record) -> Result<Exercise> {
    const REMEDY: &str = "give GSM8K's own files, whose rows have a question and an answer";
    let text = |column| match record.require(column, REMEDY)?.as_str() {
        Some(text) if !text.trim().is_empty() => Ok(text.to_owned()),
        _ => Err(record.error(column, "holds no text", REMEDY)),
    };
    let (question, solution) = (text("question")?, text("answer")?);
    let answer = solution
        .rsplit_once("####")
        .map(|(_, number)| number.trim().replace(',', ""))
        .filter(|number| number.parse().is_ok_and(f64::is_finite))
        .ok_or_else(|| record.error("answer", "does not end with `#### ` and a number", REMEDY))?;
    Ok(Exercise { question, solution, answer })
}

fn encode(exercises: &[Exercise], split: &str) -> parquet::errors::Result<Vec<u8>> {
    let constant =
        |text: &str| -> ArrayRef { Arc::new(StringArray::from(vec![text; exercises.len()])) };
    let column = |get: fn(&Exercise) -> &str| -> ArrayRef {
        Arc::new(StringArray::from_iter_values(exercises.iter().map(get)))
    };
    let reward_model = StructArray::try_from(vec![
        ("style", constant("rule")),
        ("ground_truth", column(|exercise| &exercise.answer)),
    ])?;
    let extra_info = StructArray::try_from(vec![
        ("split", constant(split)),
        ("index", Arc::new(Int64Array::from_iter_values(0..exercises.len() as i64))),
        ("answer", column(|exercise| &exercise.solution)),
        ("question", column(|exercise| &exercise.question)),
    ])?;
    let batch = RecordBatch::try_from_iter([
        ("data_source", constant("openai/gsm8k")),
        ("prompt", prompts(exercises)),
        ("ability", constant("math")),
        ("reward_model", Arc::new(reward_model)),
        ("extra_info", Arc::new(extra_info)),
    ])?;
    let properties = WriterProperties::builder().set_compression(Compression::SNAPPY).build();
    let mut writer = ArrowWriter::try_new(Vec::new(), batch.schema(), Some(properties))?;
    writer.write(&batch)?;
    writer.into_inner()
}

fn prompts(exercises: &[Exercise]) -> ArrayRef {
    let fields = ["role", "content"].map(|name| Field::new(name, DataType::Utf8, true));
    let mut lists = ListBuilder::new(StructBuilder::from_fields(fields.to_vec(), exercises.len()));
    for exercise in exercises {
        let content = format!("{} {INSTRUCTION}", exercise.question);
        for (index, text) in ["user", &content].into_iter().enumerate() {
            let field = lists.values().field_builder::<StringBuilder>(index);
            field.expect("both fields are text").append_value(text);
        }
        lists.values().append(true);
        lists.append(true);
    }
    Arc::new(lists.finish())
}

fn write_atomically(path: &Path, bytes: &[u8]) -> std::io::Result<()> {
    let folder =
        path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    fs::create_dir_all(folder)?;
    // The umask applies, as for any new file.
    let mut file =
        tempfile::Builder::new().permissions(Permissions::from_mode(0o666)).tempfile_in(folder)?;
    file.write_all(bytes)?;
    file.as_file().sync_all()?;
    file.persist(path)?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::testing::{message_of, write};

    #[test]
    fn rows_take_verls_layout() {
        let folder = tempfile::tempdir().unwrap();
        let row = json!({"question": "How many?", "answer": "Lots.\n#### -1,234"});
        let input = write(&folder, "in.jsonl", format!("{row}\n{row}\n"));
        let output = folder.path().join("new/test.parquet");
        assert_eq!(convert(&[input], "test", &output).unwrap(), 2);
        assert_eq!(
            Value::from(open_files(&[output], &[]).unwrap().rows(&[1]).unwrap().remove(0)),
            json!({
                "data_source": "openai/gsm8k",
                "prompt": [{"role": "user", "content": format!("How many? {INSTRUCTION}")}],
                "ability": "math",
                "reward_model": {"style": "rule", "ground_truth": "-1234"},
                "extra_info": {"split": "test", "index": 1, "answer": row["answer"], "question": "How many?"},
            })
        );
    }

    #[test]
    fn a_failure_changes_no_file() {
        let folder = tempfile::tempdir().unwrap();
        let input = [write(&folder, "in.jsonl", r#"{"question": "q", "answer": "7"}"#)];
        let output = write(&folder, "out.parquet", "earlier");
        assert!(
            message_of(convert(&input, "train", &output))
                .contains("in.jsonl, row 1: column `answer`")
        );
        assert!(
            message_of(convert(&input, "train", &input[0]))
                .contains("both an input and the output")
        );
        assert_eq!(fs::read_to_string(output).unwrap(), "earlier");
    }
}
