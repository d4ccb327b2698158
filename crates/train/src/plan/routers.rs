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
        let mut routers = spec.tensors().filter(|weight| weight.is_router()).peekable();
        if routers.peek().is_none() {
            return Err(no_routers(&key, spec));
        }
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

/// `key` is set, and needs routers whose choices ferl sees.
pub(crate) fn check_has_routers(key: &str, spec: &ModelSpec) -> Result<()> {
    spec.routers().next().map(drop).ok_or_else(|| no_routers(key, spec))
}

fn no_routers(key: &str, spec: &ModelSpec) -> Error {
    let lack = match spec.weights().any(|weight| weight.experts.is_some()) {
        true => "routes its tokens in a way that ferl cannot follow",
        false => "has none",
    };
    let cause = format!("it acts on the routers of experts, and this {} model {lack}", spec.family);
    Error::new(key, cause, "remove it")
}
