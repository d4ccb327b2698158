/// One step of `torch.optim.AdamW`.
#[derive(Debug, Clone, Copy)]
pub struct AdamwStep {
    pub learning_rate: f64,
    pub betas: (f64, f64),
    pub eps: f64,
    pub weight_decay: f64,
    /// The number of this optimiser step, from 1.
    pub number: u64,
    /// Multiplies the gradient first, so that clipping needs no pass of its own over the gradient.
    pub gradient_scale: f64,
}

impl AdamwStep {
    pub(crate) fn decay(&self) -> f64 {
        1.0 - self.learning_rate * self.weight_decay
    }

    pub(crate) fn step_size(&self) -> f64 {
        self.learning_rate / (1.0 - self.betas.0.powf(self.number as f64))
    }

    pub(crate) fn variance_correction(&self) -> f64 {
        (1.0 - self.betas.1.powf(self.number as f64)).sqrt().recip()
    }

    /// The step's scalars, in the order in which the CPU's and the GPU's fused kernels take them.
    pub(crate) fn coefficients(&self) -> [f32; 7] {
        [
            self.gradient_scale,
            1.0 - self.betas.0,
            1.0 - self.betas.1,
            self.decay(),
            self.step_size(),
            self.variance_correction(),
            self.eps,
        ]
        .map(|value| value as f32)
    }
}
