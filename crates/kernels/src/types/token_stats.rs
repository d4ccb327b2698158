/// What `softmax(logits / temperature)` says about one position and its token.
#[derive(Debug, Clone, Copy, Default)]
pub struct TokenStats {
    pub log_prob: f32,
    pub entropy: f32,
    /// The sum of the squared probabilities.
    pub sum_pi_squared: f32,
    pub(crate) top_logit: f32,
    /// `ln` of the sum of `exp((logit - top_logit) / temperature)`.
    pub(crate) log_total: f32,
}

/// The gradient of the loss with respect to a [`TokenStats`].
#[derive(Debug, Clone, Copy, Default)]
pub struct TokenGradient {
    pub log_prob: f32,
    pub entropy: f32,
}
