//! All that the device is told of a pass, as one vector of i64 that one copy uploads.
//!
//! T tokens go into a pass, and N are drawn.

use ferl_kernels::Draw;
use ferl_model::DeviceInput;
use tch::{Device, Kind, Tensor};

use super::scheduler::Sequence;

/// The parts of [`Inputs`] on the host.
pub struct HostInputs(Vec<Vec<i64>>);

/// Views of an uploaded [`HostInputs`].
pub struct Inputs {
    /// [T], and 0 in place of a token that is in flight.
    known_tokens: Tensor,
    /// [T]: where each token is, among `known_tokens` followed by the last pass's sampled rows.
    sources: Tensor,
    /// [T]: what RoPE turns text by, which M-RoPE shifts from a token's index after an image.
    positions: Tensor,
    /// [N]: the row whose logits each draw takes.
    outputs: Tensor,
    /// f64 [N, 4].
    pub draws: Tensor,
    /// What `Cache::decode_pass` reads of each cache group, or empty if the pass does not use it.
    pub groups: Vec<Tensor>,
}

impl HostInputs {
    /// `rows_of_draws` gives the sampled row of each draw of the last pass. After the sequences
    /// come `padding` rows, which each draw a token for nobody.
    pub fn new(
        sequences: &[&Sequence],
        rows_of_draws: &[usize],
        padding: usize,
        groups: Vec<Vec<i64>>,
    ) -> Self {
        let rows = padding + sequences.iter().map(|it| it.planned.len()).sum::<usize>();
        let [mut tokens, mut positions, mut outputs, mut draws] = [const { Vec::new() }; 4];
        let mut sources = Vec::from_iter(0..rows as i64);
        for sequence in sequences {
            if let Some(draw) = sequence.fed_draw() {
                sources[tokens.len()] = (rows + rows_of_draws[draw]) as i64;
                tokens.push(0);
            }
            tokens.extend(sequence.known_tokens().iter().map(|&token| i64::from(token)));
            positions.extend(
                sequence.planned.clone().map(|index| sequence.placement.position(index)[0]),
            );
            outputs.extend(std::iter::repeat_n(tokens.len() as i64 - 1, sequence.draw_count()));
            draws.extend(sequence.draws().flat_map(|draw| bits(&draw)));
        }
        outputs.extend((rows - padding) as i64..rows as i64);
        draws.resize(4 * outputs.len(), 0);
        tokens.resize(rows, 0);
        positions.resize(rows, 0);
        Self([tokens, sources, positions, outputs, draws].into_iter().chain(groups).collect())
    }

    pub fn words(&self) -> Vec<i64> {
        self.0.concat()
    }

    /// The parts of `words`, which is a copy of this or of any description of the same sizes.
    pub fn views(&self, words: &Tensor) -> Inputs {
        let sizes = Vec::from_iter(self.0.iter().map(|part| part.len() as i64));
        let mut parts = words.split_with_sizes(sizes, 0);
        let groups = parts.split_off(5);
        let [known_tokens, sources, positions, outputs, draws] =
            parts.try_into().expect("five parts");
        let draws = draws.view_dtype(Kind::Double).view([outputs.size()[0], 4]);
        Inputs { known_tokens, sources, positions, outputs, draws, groups }
    }

    pub fn upload(&self, device: Device) -> Inputs {
        self.views(&ferl_tensor::vector(&self.words(), device))
    }
}

fn bits(draw: &Draw) -> [i64; 4] {
    draw.row().map(|number| number.to_bits() as i64)
}

impl Inputs {
    /// Takes the tokens that are in flight from the last pass's `sampled` rows, on the device.
    pub fn for_model(&self, sampled: &Tensor) -> DeviceInput {
        let drawn = sampled.select(1, 0).to_kind(Kind::Int64);
        let tokens = Tensor::cat(&[&self.known_tokens, &drawn], 0).index_select(0, &self.sources);
        let [positions, outputs] = [&self.positions, &self.outputs].map(Tensor::shallow_clone);
        DeviceInput { tokens, positions, outputs, routers: Default::default(), visual: None }
    }
}
