//! Requests that score sequences or train on them.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use ferl_base::Result;
use serde::{Deserialize, Serialize};

use crate::{Objective, Role, Routes, Tally, TokenData, Worker};

/// A prompt and a response, neither of them empty.
/// A model's output for a response token is read one position before it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Sequence {
    pub prompt: Arc<[u32]>,
    pub response: Arc<[u32]>,
    /// Parts of the response that are read but get no output, such as a tool's result. In order.
    pub unscored: Vec<Range<usize>>,
    /// The episode's other sequences, which do not extend this one. Their outputs follow its own.
    pub further: Vec<Sequence>,
    /// For a mixture of experts: the routes of its [inputs](Self::inputs).
    pub routes: Routes,
}

impl Sequence {
    pub fn new(prompt: Arc<[u32]>, response: Arc<[u32]>) -> Self {
        Self {
            prompt,
            response,
            unscored: Vec::new(),
            further: Vec::new(),
            routes: Routes::default(),
        }
    }

    /// The tokens that go through the model: all but the last, which predicts nothing.
    pub fn inputs(&self) -> impl Iterator<Item = u32> {
        self.prompt.iter().chain(&self.response[..self.response.len() - 1]).copied()
    }

    /// This sequence and its further ones.
    pub fn parts(&self) -> impl Iterator<Item = &Self> {
        std::iter::once(self).chain(&self.further)
    }

    /// The positions in this sequence's own response that get an output.
    pub fn scored(&self) -> impl Iterator<Item = usize> {
        let starts = [0].into_iter().chain(self.unscored.iter().map(|gap| gap.end));
        let ends = self.unscored.iter().map(|gap| gap.start).chain([self.response.len()]);
        starts.zip(ends).flat_map(|(start, end)| start..end)
    }

    /// The number of tokens in all parts, as if they shared no prefix.
    pub fn tokens(&self) -> usize {
        self.parts().map(|part| part.prompt.len() + part.response.len()).sum()
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Score {
    pub role: Role,
    pub sequences: Vec<Sequence>,
    /// Divides the logits. Positive.
    pub temperature: f32,
}

/// One number for each scored token. A scalar head fills only `values`.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Scores {
    /// Log-probs, or a scalar head's outputs.
    pub values: Vec<f32>,
    pub entropy: Vec<f32>,
    /// The sum of the squared probabilities.
    pub sum_pi_squared: Vec<f32>,
}

impl Scores {
    /// The scores of a range of the tokens.
    pub fn slice(&self, tokens: Range<usize>) -> Self {
        let cut = |column: &[f32]| column.get(tokens.clone()).unwrap_or_default().to_vec();
        Self {
            values: cut(&self.values),
            entropy: cut(&self.entropy),
            sum_pi_squared: cut(&self.sum_pi_squared),
        }
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Update {
    pub role: Role,
    /// Only the rows that need a pass. The others count in the objective's denominators.
    pub rows: Vec<(Sequence, TokenData)>,
    pub objective: Objective,
    /// The coefficient of the auxiliary loss that balances the load on the experts.
    pub balance_coefficient: f64,
    pub temperature: f32,
    pub optimiser: Optimiser,
    /// Whether sampling comes before this model's next update, so that what it parks may leave.
    pub is_last: bool,
}

/// AdamW, after clipping by the global norm.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Optimiser {
    pub learning_rate: f64,
    pub betas: (f64, f64),
    pub weight_decay: f64,
    pub max_gradient_norm: f64,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Updated {
    pub tally: Tally,
    /// Before clipping. If it is not finite, the weights were left as they were.
    pub gradient_norm: f64,
    /// The most that one worker holds of this model's master weights, gradients and moments.
    pub optimiser_bytes: u64,
    /// The most host memory that one worker's process has had resident.
    pub peak_bytes: Option<u64>,
}

/// All that scoring needs to know of a reward model.
pub trait Classifier {
    /// The model's output at the last token of each text that is not its pad token.
    fn classify(&mut self, texts: Vec<Arc<[u32]>>) -> Result<Vec<f32>>;
}

impl Classifier for dyn Worker + '_ {
    fn classify(&mut self, texts: Vec<Arc<[u32]>>) -> Result<Vec<f32>> {
        // Equal texts are scored once. In different passes they might round apart, and a group's
        // normalisation would blow that up into an advantage.
        let (mut places, mut sequences) = (HashMap::new(), Vec::new());
        for text in &texts {
            places.entry(text).or_insert_with(|| {
                // The output for a response token is read at the position before it, whatever the token.
                sequences.push(Sequence::new(text.clone(), [0].into()));
                sequences.len() - 1
            });
        }
        let scores = self.score(Score { role: Role::RewardModel, sequences, temperature: 1.0 })?;
        Ok(texts.iter().map(|text| scores[places[text]].values[0]).collect())
    }
}
