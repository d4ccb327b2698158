//! Reads a JSON Lines file that may be missing, damaged or still being written.

use std::fs::File;
use std::io::{BufRead, BufReader, ErrorKind};
use std::ops::ControlFlow;
use std::path::Path;

use ferl_base::{IoContext, Result, count};
use serde::de::DeserializeOwned;

/// Passes each record to `visit` until that breaks. Damaged lines are described in `gaps`.
pub fn read<T: DeserializeOwned>(
    path: &Path,
    gaps: &mut Vec<String>,
    mut visit: impl FnMut(T) -> ControlFlow<()>,
) -> Result<()> {
    let mut file = match File::open(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        file => BufReader::new(file.at(path, "read the file")?),
    };
    let (mut line, mut damaged, mut first_damaged) = (Vec::new(), 0, None);
    for number in 1.. {
        line.clear();
        file.read_until(b'\n', &mut line).at(path, "read the file")?;
        // A line without its end is the last, and may be half written.
        let is_last = !line.ends_with(b"\n");
        let flow = match serde_json::from_slice(&line) {
            Ok(record) => visit(record),
            Err(_) if is_last || line.trim_ascii().is_empty() => ControlFlow::Continue(()),
            Err(_) => {
                damaged += 1;
                first_damaged.get_or_insert(number);
                ControlFlow::Continue(())
            }
        };
        if is_last || flow.is_break() {
            break;
        }
    }
    if let Some(first) = first_damaged {
        let (lines, path) = (count(damaged, "line"), path.display());
        gaps.push(format!("{lines} of {path} could not be read, first line {first}"));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn damage_is_counted_but_a_half_written_last_line_is_not() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, b"[1]\n\n\0\0\xff\n[2]\r\n{}\n[3").unwrap();
        let (mut seen, mut gaps) = (Vec::new(), Vec::new());
        let visit = |[number]: [u8; 1]| {
            seen.push(number);
            ControlFlow::Continue(())
        };
        read(file.path(), &mut gaps, visit).unwrap();
        assert_eq!(seen, [1, 2]);
        let path = file.path().display();
        assert_eq!(gaps, [format!("2 lines of {path} could not be read, first line 3")]);
    }
}
