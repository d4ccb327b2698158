//! Stops a run whose gradients stay non-finite.

use std::cell::RefCell;

use ferl_base::{Error, Result};
use ferl_protocol::Role;

/// One non-finite gradient may come from an odd batch, but this many in a row come from the weights.
const MAX_SKIPPED_UPDATES: usize = 3;

/// The updates that were skipped since each model's last finite gradient.
#[derive(Default)]
pub(crate) struct SkippedUpdates(RefCell<Vec<Role>>);

impl SkippedUpdates {
    pub fn record(&self, role: Role, gradient_norm: f64) -> Result<()> {
        let mut skipped = self.0.borrow_mut();
        if gradient_norm.is_finite() {
            // A gradient of 0 shows nothing, since equal rewards get no backward pass.
            skipped.retain(|&other| other != role || gradient_norm == 0.0);
            return Ok(());
        }
        skipped.push(role);
        let name = role.name();
        if skipped.iter().filter(|&&other| other == role).count() >= MAX_SKIPPED_UPDATES {
            return Err(Error::new(
                format!("the {name}"),
                format!("its gradient was not finite in {MAX_SKIPPED_UPDATES} updates in a row"),
                "training has diverged: resume an earlier checkpoint with a lower learning rate",
            ));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_real_gradient_of_the_same_model_ends_a_series_of_skipped_updates() {
        let stops = |norms: &[f64]| {
            let skipped = SkippedUpdates::default();
            norms.iter().any(|&norm| {
                skipped.record(Role::Critic, 1.0).unwrap();
                skipped.record(Role::Actor, norm).is_err()
            })
        };
        let nan = f64::NAN;
        assert!(stops(&[nan, 0.0, f64::INFINITY, 0.0, nan]));
        assert!(!stops(&[nan, nan, 0.5, nan, nan]));
    }
}
