use std::cell::OnceCell;
use std::fmt;
use std::rc::Rc;

use ferl_kernels::Segment;
use ferl_params::Params;
use ferl_protocol::Output;
use tch::Tensor;

use super::module::{TorchModule, Transformers, or_panic};
use super::operators::{Attentions, Mixing, Operators, Store};
use crate::backbone::{Backbone, Tape};
use crate::input::{DeviceInput, Input};
use crate::mixer::{Mixer, Packed};

pub(super) struct TransformersBackbone {
    pub library: &'static dyn Transformers,
    pub config: String,
    pub constants: String,
    /// Built by the first pass, since a planner never needs it.
    pub module: OnceCell<Box<dyn TorchModule>>,
}

impl fmt::Debug for TransformersBackbone {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.constants)
    }
}

impl TransformersBackbone {
    fn module(&self, params: &Params) -> &dyn TorchModule {
        let (options, for_logits) = (params.options(), params.output == Output::Tokens);
        &**self
            .module
            .get_or_init(|| or_panic(self.library.module(&self.config, options, for_logits)))
    }
}

impl Backbone for TransformersBackbone {
    fn forward(&self, params: &Params, input: &DeviceInput, mixer: &mut dyn Mixer) -> Tensor {
        let operators = &mut Operators::new(Store::Forward(params), Mixing::Unsaved(mixer), input);
        or_panic(self.module(params).forward(operators, input))
    }

    fn forward_with_tape<'a>(
        self: Rc<Self>,
        params: &Params,
        input: DeviceInput,
        mut packed: Packed<'a>,
        recompute: bool,
    ) -> (Tensor, Tape<'a>) {
        let mut saved = Attentions::new();
        let mixing = match recompute {
            true => Mixing::Unsaved(&mut packed),
            false => Mixing::Saved(&packed, &mut saved),
        };
        let mut operators = Operators::new(Store::Forward(params), mixing, &input);
        let (hidden, tape) =
            or_panic(self.module(params).forward_with_tape(&mut operators, &input, recompute));
        let tape = move |params: &mut Params, d_hidden: &Tensor| {
            let mixing = Mixing::Saved(&packed, &mut saved);
            or_panic(tape(&mut Operators::new(Store::Backward(params), mixing, &input), d_hidden));
            params.end_layers_from(0);
        };
        (hidden, Box::new(tape))
    }

    fn can_be_captured(&self, params: &Params) -> bool {
        let input = Input { tokens: vec![0], positions: vec![0], outputs: vec![0] };
        let input = input.upload(params.options().1);
        let segments = [Segment { rows: 0..1, prefix: Vec::new() }];
        let mixer = &mut Packed::new(params, &segments);
        let operators = &mut Operators::new(Store::Forward(params), Mixing::Unsaved(mixer), &input);
        or_panic(self.module(params).stays_on_device(operators, &input))
    }
}
