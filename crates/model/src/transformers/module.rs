//! What the transformers backbone needs from Python.

use std::panic::resume_unwind;
use std::path::Path;

use ferl_base::Result;
use tch::{Device, Kind, Tensor};

use super::operators::Operators;
use crate::input::DeviceInput;

/// The transformers library. `config` is the text of a `config.json`.
pub trait Transformers: Sync {
    /// The model's `spec` and `constants` as JSON, or the reason why it is refused, which names
    /// `path`. It reads no weights.
    fn describe(&self, path: &Path, config: &str) -> Result<String>;

    /// Refuses the model if a shrunken random copy of it gives other results in ferl than in
    /// transformers alone.
    fn check(&self, path: &Path, config: &str) -> Result<()>;

    /// With `for_logits`, the module ends at the input of the head that gives logits. Otherwise it
    /// ends with the decoder.
    fn module(
        &self,
        config: &str,
        options: (Kind, Device),
        for_logits: bool,
    ) -> Result<Box<dyn TorchModule>>;
}

/// A model's `nn.Module`, without weights.
pub trait TorchModule {
    /// The final hidden states [outputs, D].
    fn forward(&self, operators: &mut Operators, input: &DeviceInput) -> Result<Tensor>;

    /// [`Self::forward`] under autograd. With `recompute`, each layer saves only its input.
    fn forward_with_tape(
        &self,
        operators: &mut Operators,
        input: &DeviceInput,
        recompute: bool,
    ) -> Result<(Tensor, TorchTape)>;

    /// Runs [`Self::forward`], and says whether it did without every operator that waits for the
    /// device or reads the host's memory.
    fn stays_on_device(&self, operators: &mut Operators, input: &DeviceInput) -> Result<bool>;
}

/// Autograd's backward pass from the gradient of the output, on the calling thread.
pub type TorchTape = Box<dyn FnOnce(&mut Operators, &Tensor) -> Result<()>>;

/// An exception ends a pass as libtorch's errors do, so a worker recovers from running out of
/// memory in the same way.
pub(super) fn or_panic<T>(result: Result<T>) -> T {
    result.unwrap_or_else(|error| resume_unwind(Box::new(error.problems()[0].cause.clone())))
}
