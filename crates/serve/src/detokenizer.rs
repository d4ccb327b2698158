//! Text that arrives a few bytes at a time, and ends before its first stop string.

use std::sync::Arc;

/// Releases only whole characters, and nothing that may yet turn out to begin a stop string.
pub struct Detokenizer {
    stops: Arc<[String]>,
    /// The first bytes of a character that is not complete yet.
    undecoded: Vec<u8>,
    /// Text that may be the start of a stop string.
    held: String,
    /// The number of characters that have been released.
    released: usize,
    has_stopped: bool,
}

impl Detokenizer {
    /// No stop string is empty.
    pub fn new(stops: Arc<[String]>) -> Self {
        Self { stops, undecoded: Vec::new(), held: String::new(), released: 0, has_stopped: false }
    }

    pub fn released(&self) -> usize {
        self.released
    }

    /// The index of the character in which `bytes` would begin.
    pub fn position_of(&self, bytes: &[u8]) -> usize {
        let breaks_off = !self.undecoded.is_empty() && !matches!(bytes, [] | [0x80..=0xBF, ..]);
        self.released + self.held.chars().count() + usize::from(breaks_off)
    }

    /// Whether a stop string has ended the text.
    pub fn has_stopped(&self) -> bool {
        self.has_stopped
    }

    /// Returns the text that is now certain.
    pub fn push(&mut self, bytes: &[u8], is_last: bool) -> String {
        self.undecoded.extend(bytes);
        let unfinished = if is_last { 0 } else { self.unfinished() };
        let rest = self.undecoded.split_off(self.undecoded.len() - unfinished);
        self.held += &String::from_utf8_lossy(&self.undecoded);
        self.undecoded = rest;

        let stop = self.first_stop();
        self.has_stopped = stop.is_some();
        let doubtful = || self.possible_stop().filter(|_| !is_last);
        let end = stop.or_else(doubtful).unwrap_or(self.held.len());
        let text: String = self.held.drain(..end).collect();
        self.released += text.chars().count();
        text
    }

    /// How many bytes at the end may yet become a character.
    fn unfinished(&self) -> usize {
        let last = self.undecoded.utf8_chunks().last();
        last.map(|chunk| chunk.invalid())
            .filter(|tail| str::from_utf8(tail).is_err_and(|error| error.error_len().is_none()))
            .map_or(0, <[u8]>::len)
    }

    /// Where the stop string that ends first begins, so that token boundaries do not matter.
    fn first_stop(&self) -> Option<usize> {
        let found = (self.stops.iter())
            .filter_map(|stop| self.held.find(stop).map(|start| (start + stop.len(), start)));
        found.min().map(|(_, start)| start)
    }

    fn possible_stop(&self) -> Option<usize> {
        let mut starts = self.held.char_indices().map(|(start, _)| start);
        starts.find(|&start| (self.stops.iter()).any(|stop| stop.starts_with(&self.held[start..])))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Checks the result for every size of piece.
    #[track_caller]
    fn check(bytes: &[u8], stops: &[&str], expected: &str, stops_early: bool) {
        for size in 1..=bytes.len() {
            let mut text = Detokenizer::new(stops.iter().map(|&stop| stop.to_owned()).collect());
            let mut pieces = bytes.chunks(size).peekable();
            let mut released = String::new();
            while let Some(piece) = pieces.next().filter(|_| !text.has_stopped()) {
                released += &text.push(piece, pieces.peek().is_none());
            }
            assert_eq!((&*released, text.has_stopped()), (expected, stops_early));
            assert_eq!(text.released(), expected.chars().count());
        }
    }

    #[test]
    fn pieces_decode_as_the_whole_does() {
        check("aé✓🦀z".as_bytes(), &[], "aé✓🦀z", false);
        let broken = b"a\xF0\x9Fb\x80\xFF\xE2\xE2\x9C\x93\xE2\x9C";
        check(broken, &[], &String::from_utf8_lossy(broken), false);
    }

    #[test]
    fn the_text_ends_before_the_stop_string_that_is_complete_first() {
        check(b"one aaab two", &["aab"], "one a", true);
        check("a✓✓!b".as_bytes(), &["✓!"], "a✓", true);
        check(b"xabcd", &["abcd", "bc"], "xa", true);
        check(b"xabc", &["bc", "abc"], "x", true);
    }

    #[test]
    fn what_only_began_like_a_stop_string_is_released() {
        check(b"EN END ENDI", &["ENDING"], "EN END ENDI", false);
        let mut text = Detokenizer::new(["END".to_owned()].into());
        assert_eq!(text.push(b"a EN", false), "a ");
        assert_eq!(text.push(b"T", false), "ENT");
    }
}
