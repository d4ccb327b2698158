//! DAPO's penalty for responses that come near the length limit.

use ferl_base::{Error, Result};
use ferl_config::RewardSettings;

use crate::sample::Reward;

#[derive(Debug, Clone, Copy)]
pub struct Overlong {
    pub max_length: usize,
    pub buffer: usize,
    factor: f64,
    log: bool,
}

impl Overlong {
    /// `None` where the penalty is off.
    pub fn new(reward: &RewardSettings) -> Result<Option<Self>> {
        let options = &reward.reward_kwargs;
        let (settings, max_length) = (&options.overlong_buffer_cfg, options.max_resp_len);
        if !settings.enable {
            return Ok(None);
        }
        if !(1..=max_length).contains(&settings.len) {
            return Err(Error::new(
                "reward.reward_kwargs.overlong_buffer_cfg.len",
                format!("a buffer of {} does not fit max_resp_len={max_length}", settings.len),
                format!("choose a length from 1 to {max_length}"),
            ));
        }
        Ok(Some(Self {
            max_length,
            buffer: settings.len,
            factor: settings.penalty_factor,
            log: settings.log,
        }))
    }

    /// The penalty keeps growing past `max_length`, as in verl.
    pub fn apply(&self, reward: &mut Reward, response_tokens: usize) {
        let excess = response_tokens.saturating_sub(self.max_length - self.buffer);
        // Subtracting from zero keeps "no penalty" from being logged as -0.
        let penalty = 0.0 - excess as f64 / self.buffer as f64 * self.factor;
        reward.value += penalty;
        if self.log {
            reward.fields.insert("overlong_reward".into(), penalty.into());
            reward.fields.insert("overlong".into(), (penalty < 0.0).into());
        }
    }
}
