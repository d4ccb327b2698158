//! The key that a user most likely meant.

use strsim::damerau_levenshtein as distance;

use super::{Class, OPTIONAL_PREFIX, Vocabulary, head};
use crate::schema::join;

/// The most edits that still look like a typo.
const TYPO: usize = 3;

impl Vocabulary {
    /// The nearest known key, with the optional prefix if the user wrote it.
    pub fn nearest(&self, written: &str) -> String {
        let prefixed = distance(head(written), OPTIONAL_PREFIX) <= TYPO;
        let key = written.split_once('.').filter(|_| prefixed).map_or(written, |(_, key)| key);
        let nearest = self.nearest_unprefixed(&self.current_name(key));
        if prefixed && ["model", "actor", "ref", "rollout"].contains(&head(&nearest)) {
            return join(OPTIONAL_PREFIX, &nearest);
        }
        nearest
    }

    fn nearest_unprefixed(&self, key: &str) -> String {
        let mut candidates = Vec::new();
        for (known, is_open) in self.known_keys() {
            candidates.push(known.to_owned());
            // The mistake may be in the subtree's own name.
            let depth = known.split('.').count();
            if is_open && let Some(rest) = key.splitn(depth + 1, '.').nth(depth) {
                let inside = join(known, rest);
                candidates.extend((distance(key, &inside) <= TYPO).then_some(inside));
            }
        }
        candidates.sort_by_cached_key(|candidate| remoteness(key, candidate));
        let is_known = |candidate: &String| {
            let name = self.current_name(candidate);
            let in_mapping =
                self.field_around(&name).is_some_and(|(field, _)| field.is_free_form());
            in_mapping || !matches!(self.classify(&name), Class::Unknown | Class::Section)
        };
        candidates.into_iter().find(is_known).unwrap_or_default()
    }
}

/// The edit distance, except that the right name in the wrong section, as in `actor.lr`, counts as
/// near.
fn remoteness(key: &str, candidate: &str) -> (usize, usize) {
    const WRONG_SECTION: usize = 2;
    let edits = distance(key, candidate);
    let same_role = head(key) == head(candidate);
    let moved = 2 * distance(last(key), last(candidate)) + WRONG_SECTION + usize::from(!same_role);
    (edits.min(moved), edits)
}

fn last(key: &str) -> &str {
    key.rsplit_once('.').map_or(key, |(_, name)| name)
}
