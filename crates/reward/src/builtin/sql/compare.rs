//! Whether two results hold the same rows, under some order of their columns.

use std::collections::{HashMap, HashSet};

use rusqlite::types::ValueRef;

pub type Column = Vec<Cell>;

/// A value with Python's equality, in which 1 equals 1.0.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Cell {
    Null,
    Integer(i64),
    /// The bits of a number that is no integer.
    Real(u64),
    Text(Box<[u8]>),
    Blob(Box<[u8]>),
}

impl From<ValueRef<'_>> for Cell {
    fn from(value: ValueRef<'_>) -> Self {
        let integers = i64::MIN as f64..i64::MAX as f64;
        match value {
            ValueRef::Null => Self::Null,
            ValueRef::Integer(n) => Self::Integer(n),
            ValueRef::Real(x) if x.fract() == 0.0 && integers.contains(&x) => {
                Self::Integer(x as i64)
            }
            ValueRef::Real(x) => Self::Real(x.to_bits()),
            ValueRef::Text(bytes) => Self::Text(bytes.into()),
            ValueRef::Blob(bytes) => Self::Blob(bytes.into()),
        }
    }
}

/// Rows are a multiset unless `ordered`. Two empty results agree whatever their columns.
pub fn same_rows(expected: &[Column], found: &[Column], ordered: bool) -> bool {
    let height = |columns: &[Column]| columns.first().map_or(0, Vec::len);
    let rows = height(expected);
    if rows != height(found) || (rows > 0 && expected.len() != found.len()) {
        return false;
    }
    // Rows may pair up only within a class. In an ordered result each position is its own.
    let classes: Vec<usize> = (0..rows).map(|row| if ordered { row } else { 0 }).collect();
    rows == 0 || pair_columns(expected, found.iter().collect(), &classes, &classes)
}

/// Finds a partner for each expected column in turn. Rows that agree so far share a class.
fn pair_columns(
    expected: &[Column],
    unpaired: Vec<&Column>,
    expected_classes: &[usize],
    found_classes: &[usize],
) -> bool {
    let Some((column, later)) = expected.split_first() else {
        return true;
    };
    let mut classes = HashMap::new();
    let refined: Vec<usize> = (expected_classes.iter().zip(column))
        .map(|key| {
            let next = classes.len();
            *classes.entry(key).or_insert(next)
        })
        .collect();
    let sizes = sorted(&refined);

    // Trying a column's exact copies too would take factorial time on a result full of NULLs.
    let mut tried = HashSet::new();
    (0..unpaired.len()).filter(|&index| tried.insert(unpaired[index])).any(|index| {
        let keys = found_classes.iter().zip(unpaired[index]);
        let found: Option<Vec<usize>> = keys.map(|key| classes.get(&key).copied()).collect();
        found.is_some_and(|found| {
            let mut rest = unpaired.clone();
            rest.remove(index);
            sorted(&found) == sizes && pair_columns(later, rest, &refined, &found)
        })
    })
}

fn sorted<T: Ord + Clone>(items: &[T]) -> Vec<T> {
    let mut items = items.to_vec();
    items.sort_unstable();
    items
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// Tries all six orders of three columns.
    fn by_brute_force(expected: &[[i64; 3]], found: &[[i64; 3]], ordered: bool) -> bool {
        let orders = [[0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]];
        orders.iter().any(|order| {
            let found: Vec<_> = found.iter().map(|row| order.map(|index| row[index])).collect();
            if ordered { found == expected } else { sorted(&found) == sorted(expected) }
        })
    }

    fn columns(rows: &[[i64; 3]]) -> Vec<Column> {
        (0..3).map(|index| rows.iter().map(|row| Cell::Integer(row[index])).collect()).collect()
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 5000,
            rng_seed: RngSeed::Fixed(0),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn agrees_with_trying_every_order(
            pairs in prop::collection::vec(([0..2_i64, 0..2, 0..2], [0..2_i64, 0..2, 0..2]), 0..5),
            ordered: bool,
        ) {
            let (expected, found): (Vec<_>, Vec<_>) = pairs.into_iter().unzip();
            prop_assert_eq!(
                same_rows(&columns(&expected), &columns(&found), ordered),
                by_brute_force(&expected, &found, ordered)
            );
        }
    }

    #[test]
    fn many_equal_columns_are_not_permuted() {
        let expected = vec![vec![Cell::Null]; 40];
        let mut found = expected.clone();
        found[0] = vec![Cell::Integer(1)];
        assert!(!same_rows(&expected, &found, false));
    }
}
