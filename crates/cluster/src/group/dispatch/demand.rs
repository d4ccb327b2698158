//! How many KV blocks a request is expected to hold while it runs.

use ferl_kernels::BLOCK_TOKENS;
use ferl_protocol::Generate;

/// KV blocks of one request.
#[derive(Clone, Copy)]
pub struct Demand {
    /// The prompt's full blocks, which its samples share.
    shared: usize,
    of_each_sample: usize,
}

impl Demand {
    pub fn blocks(self, unfinished_samples: usize) -> usize {
        match unfinished_samples {
            0 => 0,
            samples => self.shared + samples * self.of_each_sample,
        }
    }
}

/// The lengths of the responses that have ended. Most end far short of their budget, so reserving
/// the budget would leave most of a pool empty.
#[derive(Default, Clone, Copy)]
pub struct Lengths {
    responses: usize,
    tokens: usize,
}

impl Lengths {
    pub fn add(&mut self, response_tokens: usize) {
        self.responses += 1;
        self.tokens += response_tokens;
    }

    /// A response is expected to be of the mean length, within its budget. Averaged over the time
    /// that it runs, it holds half of that.
    pub fn demand(self, request: &Generate) -> Demand {
        let (prompt, budget) = (request.prompt.len(), request.params.max_tokens);
        let expected =
            self.tokens.checked_div(self.responses).map_or(budget, |mean| mean.min(budget));
        Demand {
            shared: prompt / BLOCK_TOKENS,
            of_each_sample: (prompt % BLOCK_TOKENS + expected.div_ceil(2)).div_ceil(BLOCK_TOKENS),
        }
    }
}
