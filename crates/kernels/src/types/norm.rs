/// The constants of an RMS norm.
#[derive(Debug, Clone, Copy)]
pub struct Norm {
    pub eps: f64,
    /// Is added to the weight, in f32. It is 1 for a zero-centred norm.
    pub offset: f64,
}

impl Norm {
    pub fn new(eps: f64) -> Self {
        Self { eps, offset: 0.0 }
    }
}
