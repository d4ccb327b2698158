use std::ops::Range;

use proptest::option::of;
use proptest::prelude::*;

use crate::types::Heads;

/// Heads that differ from ordinary attention in any number of ways.
pub fn any_heads(groups: Range<usize>) -> impl Strategy<Value = Heads> {
    let windows = prop_oneof![2..9usize, 9..100usize];
    let options = (of(1..70usize), of(0.2..2.0), of(windows), of(0.5..5.0));
    (1..3usize, groups, 2..70usize, options).prop_map(|(key_value, group, width, options)| {
        let (value_width, sharpness, window, soft_cap) = options;
        let ordinary = Heads::new(key_value * group, key_value, width);
        let scale = ordinary.scale * sharpness.unwrap_or(1.0);
        Heads { value_width: value_width.unwrap_or(width), scale, window, soft_cap, ..ordinary }
    })
}
