use ::parquet::arrow::ArrowWriter;
use arrow_array::{ArrayRef, RecordBatch, StringArray};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::json;

use super::*;
use crate::testing::{assert_mentions, testdata, write};

fn read_all(content: impl AsRef<[u8]>) -> Result<Value> {
    read_named("data", content)
}

fn read_named(name: &str, content: impl AsRef<[u8]>) -> Result<Value> {
    let folder = tempfile::tempdir().unwrap();
    read_file(write(&folder, name, content))
}

fn read_file(path: PathBuf) -> Result<Value> {
    let source = open_files(&[path], &[])?;
    Ok(source.rows(&Vec::from_iter(0..source.len()))?.into())
}

/// A file with a column `text`, and a row group for each slice.
fn parquet_bytes(groups: &[&[&str]]) -> Vec<u8> {
    let batch = |texts: &[&str]| {
        let column: ArrayRef = Arc::new(StringArray::from(texts.to_vec()));
        RecordBatch::try_from_iter([("text", column)]).unwrap()
    };
    let mut writer = ArrowWriter::try_new(Vec::new(), batch(&[]).schema(), None).unwrap();
    for texts in groups {
        writer.write(&batch(texts)).unwrap();
        writer.flush().unwrap();
    }
    writer.into_inner().unwrap()
}

#[test]
fn pyarrows_types_and_codecs_are_read() {
    let rows = open_files(&[testdata("types.parquet")], &[]).unwrap().rows(&[0, 1]).unwrap();
    assert_eq!(
        Value::from(rows[0].clone()),
        json!({
            "large": "a", "view": "b", "dictionary": "c",
            "integer": u64::MAX, "float": 2.0, "nan": null, "decimal": "12.50",
            "date": "2024-02-29", "time": "12:00:01.500",
            "timestamp": "2024-02-29T12:00:01.500+00:00",
            "binary": [255, 0], "map": {"1": true}, "nested": [{"k": [1, null]}], "nothing": null,
        })
    );
    assert!(rows[1].values().all(Value::is_null));
}

#[test]
fn every_writer_and_compression_gives_the_same_rows() {
    let written = read_file(testdata("writers/rows.jsonl")).unwrap();
    let codecs = ["uncompressed", "snappy", "gzip", "brotli", "lz4", "zstd"];
    let writers = ["pandas", "polars", "duckdb"];
    let names = writers.map(|writer| codecs.map(|codec| format!("{writer}-{codec}"))).concat();
    for name in names.iter().map(String::as_str).chain(["datasets", "fastparquet"]) {
        let rows = read_file(testdata(&format!("writers/{name}.parquet"))).unwrap();
        assert_eq!(rows, written, "{name}");
    }
}

#[test]
fn a_parquet_column_of_json_keeps_each_values_type() {
    let answers = [json!(18), json!("18"), json!(0.5), json!(["a", 1])];
    let expected = Value::from_iter(answers.map(|answer| json!({"answer": answer})));
    assert_eq!(read_file(testdata("writers/mixed.parquet")).unwrap(), expected);
    assert_eq!(
        read_file(testdata("writers/logical.parquet")).unwrap(),
        json!([{
            "struct": {"n": 1, "truth": "7", "text": "\"7\""}, "list": [[1]], "map": {"k": true},
            "id": "01234567-89ab-cdef-0123-456789abcdef",
        }])
    );
}

#[test]
fn files_of_different_formats_are_one_dataset() {
    let folder = tempfile::tempdir().unwrap();
    let source = open_files(
        &[
            write(&folder, "a.parquet", parquet_bytes(&[&["0", "1"], &["2"]])),
            write(&folder, "b.jsonl", "{\"text\": \"3\"}\n{\"text\": \"4\"}"),
            write(&folder, "c.parquet", parquet_bytes(&[&["5"]])),
        ],
        &[],
    )
    .unwrap();
    let indices = [5, 2, 4, 0, 2, 3, 1];
    for (row, index) in source.rows(&indices).unwrap().iter().zip(indices) {
        assert_eq!(row["text"], index.to_string());
    }
    assert_eq!(source.len(), 6);
    assert!(source.locate(4).ends_with("b.jsonl, row 2"));
}

#[test]
fn rows_outlast_the_spools_move_from_memory_to_disk() {
    let texts = ["a", "b", "c"].map(|letter| letter.repeat(12 << 20));
    let bytes = parquet_bytes(&[&[&texts[0]], &[&texts[1]], &[&texts[2]]]);
    let folder = tempfile::tempdir().unwrap();
    let source = open_files(&[write(&folder, "big.parquet", bytes)], &[]).unwrap();
    for index in [1, 0, 2, 1] {
        assert!(source.rows(&[index]).unwrap()[0]["text"] == texts[index]);
    }
}

#[test]
fn json_is_read_as_editors_and_python_write_it() {
    for content in [
        "\u{feff}{\"a\": \"NaN\"}\r\n\r\n  \n\u{feff}{\"a\": null}\r\n\r\n",
        "{\"a\": \"NaN\"}\r{\"a\": null}\r",
        "{\"a\": \"NaN\"}\n\u{feff}\n{\"a\": null}\n",
        "\n{\"a\": \"NaN\"},\n{\"a\": NaN}",
        "\u{feff} [\r\n {\"a\": \"NaN\"} ,\r\n {\"a\": -Infinity},\r\n]\r\n",
        "{\n  \"a\": \"NaN\"\n}\n{\n  \"a\": null\n}\n",
    ] {
        assert_eq!(read_all(content).unwrap(), json!([{"a": "NaN"}, {"a": null}]));
    }
}

#[test]
fn a_huge_integer_keeps_its_digits() {
    let row = r#"{"a": [1267650600228229401496703205376, -9223372036854775809, 18446744073709551615, 1e30]}"#;
    let expected =
        json!(["1267650600228229401496703205376", "-9223372036854775809", u64::MAX, 1e30]);
    assert_eq!(read_all(row).unwrap()[0]["a"], expected);
}

#[test]
fn csv_is_read_as_spreadsheets_pandas_and_people_write_it() {
    let expected = json!([{"q": "a, \"b\"\nc;", "a": "007"}, {"q": "5\" 世界", "a": null}]);
    let first = "\"a, \"\"b\"\"\nc;\"";
    for content in [
        format!("q,a\n{first},007\n5\" 世界,"),
        format!("\u{feff}\"q\",\"a\"\n{first},\"007\"\n\"5\"\" 世界\",\"\"\n")
            .replace('\n', "\r\n"),
        format!("q;a\n{first};007\n5\" 世界;\n;\n;\n"),
        format!("sep=|\nq|a\n{first}|007\n5\" 世界|\n"),
        format!("\nq\ta\t\n{first}\t007\t\n\n  \n5\" 世界\t\t\n\n"),
        format!(",q,a\n0,{first},007\n1,5\" 世界,\n"),
        format!("q , a\n{first} , \"007\"\n5\" 世界 , \n"),
        format!("\u{feff}q,a\r\n{first},007\r\n\u{feff}q,a\n5\" 世界,\n"),
    ] {
        assert_eq!(read_named("data.CSV", &content).unwrap(), expected, "{content:?}");
    }
    assert_eq!(read_named("a.tsv", "q\ta\r x \t1\r").unwrap(), json!([{"q": " x ", "a": "1"}]));
    assert_eq!(read_named("a.tsv", "q\nOne, two\n").unwrap(), json!([{"q": "One, two"}]));
    for json in ["{\"a\": 1}", "[\n  {\"a\": 1}\n]"] {
        assert_eq!(read_named("a.csv", json).unwrap(), json!([{"a": 1}]));
    }
}

#[test]
fn csv_that_could_be_misread_is_refused_with_its_line() {
    let cases: [(&[u8], &str); 10] = [
        (b"q,a\n\"x\ny\",1\n\nOne, two,3\n", "row 2 (line 5): has 3 cells, and the header has 2"),
        (b"q,a\r\n\r\nx\r\ny,1\r\n", "row 1 (line 3): has 1 cell, and"),
        (b"q,a\rx,1\ry\r", "row 2 (line 3): has 1 cell, and"),
        (b"q,a\nx,\"1\ny,2\n", "row 1 (line 2): has a quote that is never closed in column 2"),
        (b"q,a\n\"x,1\n\"y\",2\n", "has text after a closing quote in column 1"),
        (b"q,a\n\"Hi\" she said,1\n", "has text after a closing quote in column 1"),
        (b"Results,\n,\nq,a\nx,1\n", "remove any title"),
        (b"q,a,q\n1,2,3\n", "header: names two columns `q`"),
        (b"q,a\ncaf\xe9,1\n", "row 1 (line 2): is not UTF-8"),
        (b"q,a\n", "has no rows"),
    ];
    for (content, expected) in cases {
        assert_mentions(read_named("data.csv", content), expected);
    }
}

#[test]
fn a_row_that_is_too_large_is_refused_before_the_rest_of_the_file_is_read() {
    let folder = tempfile::tempdir().unwrap();
    for (name, start, place) in [
        ("a.jsonl", "{}\n{\"a\": \"", "row 2"),
        ("a.json", "[{}, {\"a\": \"", "row 2"),
        ("a.csv", "a\nb\n\"cut", "line 3"),
    ] {
        // The file is sparse, so it takes no room.
        let path = write(&folder, name, start);
        File::options().write(true).open(&path).unwrap().set_len(20 * MAX_ROW.0).unwrap();
        assert_mentions(read_file(path), &format!("{place}: is larger than 256 MB"));
    }
}

#[test]
fn nesting_is_limited() {
    let row =
        |levels: usize| format!("{{\"a\": {}{}}}", "[".repeat(levels - 1), "]".repeat(levels - 1));
    read_all(row(64)).unwrap();
    for levels in [65, 100_000] {
        assert_mentions(read_all(row(levels)), "row 1: is nested more than 64 levels deep");
    }
}

#[test]
fn unreadable_files_are_explained() {
    let parquet = parquet_bytes(&[&["a"]]);
    let cases: [(&[u8], &str); 16] = [
        (b"", "has no rows"),
        (b"[ ]", "has no rows"),
        (b"prompt,answer\n", "if it is CSV, end its name with .csv"),
        (b"```json\n{}", "it starts with \"```json\""),
        (b"PK\x03\x04", "is a workbook"),
        (b"\xff\xff\xff\xff", "is an Arrow file"),
        (b"\x1f\x8b\x08", "is compressed"),
        (b"\xff\xfe{\0", "UTF-16"),
        (b"version https://git-lfs", "Git LFS pointer"),
        (&parquet[..parquet.len() - 9], "cut short or damaged"),
        (b"{}\n{\"a\": \n{}", "row 2: is not valid JSON"),
        (b"{}\n\n\n{]\n", "row 2 (line 4): is not valid JSON"),
        (b"{\"a\": \"\xe9\"}", "row 1: is not UTF-8"),
        (b"[{}, 3]", "row 2: is a number, not an object"),
        (b"[{}, {\"a\": [", "row 2: the file ends before"),
        (b"[{}]\n[{}]", "text follows the end"),
    ];
    for (content, expected) in cases {
        assert_mentions(read_all(content), expected);
    }
}

#[test]
fn every_bad_path_is_reported_at_once() {
    let folder = tempfile::tempdir().unwrap();
    let error =
        open_files(&[folder.path().join("absent"), folder.path().into()], &[]).err().unwrap();
    assert!(error.problems()[0].subject.ends_with("absent"));
    assert!(error.problems()[1].cause.contains("is a folder"));
}

#[test]
fn a_file_that_is_rewritten_is_not_misread() {
    let folder = tempfile::tempdir().unwrap();
    let source = open_files(&[write(&folder, "a.jsonl", "{}\n")], &[]).unwrap();
    write(&folder, "a.jsonl", "{}\n{}\n");
    assert_mentions(source.rows(&[0]), "changed while it was in use");
}

#[test]
fn a_fingerprint_follows_the_rows_and_not_the_files_name() {
    type Writer = fn(&[&str]) -> Vec<u8>;
    let writers: [(&str, Writer); 4] = [
        ("parquet", |texts| parquet_bytes(&[texts])),
        ("csv", |texts| format!("text\n{}", texts.join("\n")).into()),
        ("json", |texts| {
            Value::from_iter(texts.iter().map(|t| json!({"t": t}))).to_string().into()
        }),
        ("jsonl", |texts| {
            String::from_iter(texts.iter().map(|t| format!("{{\"t\": {t}}}\n"))).into()
        }),
    ];
    for (ending, bytes) in writers {
        let of = |name: &str, files: &[&[&str]]| {
            let folder = tempfile::tempdir().unwrap();
            let paths = (files.iter().enumerate())
                .map(|(at, texts)| write(&folder, &format!("{name}{at}.{ending}"), bytes(texts)));
            open_files(&Vec::from_iter(paths), &[]).unwrap().fingerprint()
        };
        let original = of("a", &[&["1", "2"], &["3"]]);
        assert_eq!(of("moved", &[&["1", "2"], &["3"]]), original);
        assert_ne!(of("a", &[&["1", "2"], &["3", "4"]]), original);
        assert_ne!(of("a", &[&["1", "5"], &["3"]]), original);
        assert_ne!(of("a", &[&["2", "1"], &["3"]]), original);
        assert_ne!(of("a", &[&["3"], &["1", "2"]]), original);
    }
}

#[test]
fn a_computed_dataset_is_sampled_and_its_random_rows_are_no_change() {
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

    struct Computed<F>(usize, F);
    impl<F: Fn(usize) -> usize + Send + Sync> RowSource for Computed<F> {
        fn len(&self) -> usize {
            self.0
        }
        fn rows(&self, indices: &[usize]) -> Result<Vec<Row>> {
            Ok(indices
                .iter()
                .map(|&at| Row::from_iter([("n".into(), self.1(at).into())]))
                .collect())
        }
        fn locate(&self, _: usize) -> String {
            String::new()
        }
    }

    let original = Computed(50, |at| at).fingerprint();
    assert_eq!(Computed(50, |at| at).fingerprint(), original);
    assert_ne!(Computed(50, |at| 49 - at).fingerprint(), original);
    assert_ne!(Computed(50, |at: usize| at.max(1)).fingerprint(), original);

    let reads = AtomicUsize::new(0);
    let random = |len| Computed(len, |_| reads.fetch_add(1, Relaxed)).fingerprint();
    assert_eq!(random(1 << 60), random(1 << 60));
    assert_eq!(reads.load(Relaxed), 4000);
    assert_ne!(random(50), random(51));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(0), failure_persistence: None, ..Default::default() })]

    #[test]
    fn csv_reads_back_whatever_its_cells_hold(
        rows in prop::collection::vec((r#"[,;"\n é]{0,4}x[,;"\n ]{0,3}"#, r#"[,;"\n\t é]{1,5}"#), 1..5),
        line_end in "\n|\r\n|\n\n",
    ) {
        // As Python's csv module writes a cell.
        let cell = |text: &str| match text.contains([',', '"', '\n']) {
            true => format!("\"{}\"", text.replace('"', "\"\"")),
            false => text.to_owned(),
        };
        let lines = rows.iter().map(|(q, a)| format!("{line_end}{},{}", cell(q), cell(a)));
        let expected = Value::from_iter(rows.iter().map(|(q, a)| json!({"q": q, "a": a})));
        prop_assert_eq!(read_named("a.csv", format!("q,a{}", String::from_iter(lines))).unwrap(), expected);
    }

    #[test]
    fn any_text_gives_rows_or_a_remedy(
        name in r"a\.(csv|json)",
        text in "(\u{feff}|sep=|NaN|\"a\":|[\\[\\]{},;\"\\\\\n\r\t é1-]){0,16}",
    ) {
        if let Err(error) = read_named(&name, text) {
            prop_assert!(!error.to_string().contains("a fault in ferl"), "{}", error);
        }
    }

    #[test]
    fn damaged_parquet_gives_rows_or_a_remedy(
        writer in "pandas|polars|duckdb",
        place: prop::sample::Index,
        byte: u8,
    ) {
        let mut bytes = fs::read(testdata(&format!("writers/{writer}-uncompressed.parquet"))).unwrap();
        *place.get_mut(&mut bytes) = byte;
        if let Err(error) = read_all(bytes) {
            prop_assert!(!error.to_string().contains("a fault in ferl"), "{}", error);
        }
    }

    #[test]
    fn punctuation_in_strings_never_moves_a_boundary(
        texts in prop::collection::vec(r#"[\[\]{},"\\\n é]{0,8}"#, 1..6),
    ) {
        let rows: Vec<Value> = texts.iter().map(|text| json!({text: [text, {}]})).collect();
        let lines: String = rows.iter().map(|row| format!("{row}\n")).collect();
        let objects: String = rows.iter().map(|row| format!("{row:#}\n")).collect();
        let array = Value::from(rows);
        for content in [lines, objects, format!("{array}"), format!("{array:#}")] {
            prop_assert_eq!(&read_all(content).unwrap(), &array);
        }
    }
}
