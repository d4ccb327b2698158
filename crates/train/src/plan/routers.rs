//! Checks the settings that act on the routers of a mixture of experts.

use ferl_base::{Error, Result};
use ferl_config::{LoadBalancing, ModelSettings};
use ferl_protocol::{Lora, ModelSpec};

/// Checks one model's settings in the section `key`. Returns what the summary should say of them.
pub(super) fn check_routers(
    key: &str,
    settings: &ModelSettings,
    lora: Option<&Lora>,
    spec: &ModelSpec,
) -> Result<Option<String>> {
    if settings.freeze_moe_router {
        let key = format!("{key}.freeze_moe_router");
        check_has_routers(&key, spec)?;
        let mut routers = spec.tensors().filter(|weight| weight.is_router());
        if let Some(router) =
            lora.and_then(|lora| routers.find(|it| lora.targets.contains_key(it.name)))
        {
            let cause = format!("the adapter would train the router `{}`", router.name);
            let remedy = "remove this key, or use an adapter that leaves the routers out";
            return Err(Error::new(key, cause, remedy));
        }
    }
    let (kind, coefficient) =
        (format!("{key}.moe_router_load_balancing_type"), format!("{key}.moe_aux_loss_coeff"));
    // As in Megatron, it takes both keys. Many scripts set only the coefficient.
    Ok(match (settings.moe_router_load_balancing_type, settings.moe_aux_loss_coeff > 0.0) {
        (LoadBalancing::None, false) => None,
        (LoadBalancing::None, true) => {
            Some(format!("{coefficient} adds no loss without {kind}=aux_loss"))
        }
        (LoadBalancing::AuxLoss, false) => {
            Some(format!("{kind} adds no loss while {coefficient} is 0"))
        }
        (LoadBalancing::AuxLoss, true) => check_has_routers(&kind, spec).map(|()| None)?,
    })
}

/// `key` is set, and would change nothing in a model without experts.
pub(crate) fn check_has_routers(key: &str, spec: &ModelSpec) -> Result<()> {
    if spec.routers().next().is_some() {
        return Ok(());
    }
    let cause = format!("it acts on a mixture of experts, and this {} model has none", spec.family);
    Err(Error::new(key, cause, "remove it"))
}
