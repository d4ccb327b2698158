//! How replicas with different numbers of micro-batches stay in the same collectives.

use ferl_model::Model;
use ferl_protocol::Axis;

/// What a replica needs to do next. Where replicas differ, the later variant wins.
#[derive(Clone, Copy, PartialEq)]
pub enum Next {
    Finish,
    Pass,
    Restart,
}

/// The next move of all replicas. They have different numbers of micro-batches, so they agree
/// before each.
pub fn agree(model: &Model, own: Next) -> Next {
    [Next::Finish, Next::Pass, Next::Restart][usize::from(greatest(model, own as u8))]
}

/// Whether every replica must run each forward and backward pass that any of them has.
pub fn is_in_lock_step(model: &Model) -> bool {
    model.spec().is_in_lock_step(model.process_groups().rank.mesh)
}

/// Whether `own` holds here, or on any replica that is in lock-step with this one.
pub fn any_in_step(model: &Model, own: bool) -> bool {
    if is_in_lock_step(model) { greatest(model, own.into()) > 0 } else { own }
}

fn greatest(model: &Model, own: u8) -> u8 {
    let all = model.process_groups().all_gather_scalars(Axis::Peer, &[own.into()]);
    all.into_iter().fold(0.0, f64::max) as u8
}
