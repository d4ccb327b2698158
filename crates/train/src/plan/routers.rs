//! Checks the settings that act on the routers of a mixture of experts.

use ferl_base::{Error, Result};
use ferl_protocol::ModelSpec;

/// `key` is set, and would change nothing in a model without experts.
pub(crate) fn check_has_routers(key: &str, spec: &ModelSpec) -> Result<()> {
    if spec.routers().next().is_some() {
        return Ok(());
    }
    let cause = format!("it acts on a mixture of experts, and this {} model has none", spec.family);
    Err(Error::new(key, cause, "remove it"))
}
