//! Refuses a prompt that is too long, at a cost that depends on the context and not on the prompt.

use ferl_base::Error;
use ferl_data::Tokenizer;

use super::ApiError;

/// More bytes per token than ordinary text has, so that a prompt which fits is encoded only once.
const BYTES_PER_TOKEN: usize = 8;
/// Cutting a text changes how its last word is split, by fewer tokens than this.
const TOKENS_AT_A_CUT: usize = 256;

/// The error for a request that does not fit the context. `needs` completes "this needs ...".
pub fn exceeded(field: &str, context: usize, needs: &str) -> ApiError {
    let message = format!(
        "the maximum context length is {context} tokens, and this needs {needs}; \
         shorten it, or raise --max-model-len"
    );
    ApiError::invalid(field, message).coded("context_length_exceeded")
}

/// The ids that `encode` gives for `text`, unless they are more than `context`.
pub fn encode_within(
    context: usize,
    field: &str,
    tokenizer: &Tokenizer,
    text: &str,
    encode: impl FnOnce() -> Result<Vec<u32>, Error>,
) -> Result<Vec<u32>, ApiError> {
    let invalid = |error: Error| ApiError::invalid(field, &error.problems()[0].cause);
    check_start(text, field, context, |start| Ok(tokenizer.encode(start).map_err(invalid)?.len()))?;
    let ids = encode().map_err(invalid)?;
    if ids.len() > context {
        return Err(exceeded(field, context, &format!("{} for the prompt", ids.len())));
    }
    Ok(ids)
}

/// Counts the tokens in ever longer starts of `text`, and refuses it once one cannot fit.
fn check_start(
    text: &str,
    field: &str,
    context: usize,
    mut count_tokens: impl FnMut(&str) -> Result<usize, ApiError>,
) -> Result<(), ApiError> {
    let limit = context.saturating_add(TOKENS_AT_A_CUT);
    let mut bytes = limit.saturating_mul(BYTES_PER_TOKEN);
    while bytes < text.len() {
        let end = (0..=bytes).rfind(|&end| text.is_char_boundary(end)).unwrap_or(0);
        if count_tokens(&text[..end])? > limit {
            return Err(exceeded(field, context, "more than that for the prompt alone"));
        }
        bytes *= 2;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether the text passes, and how many of its bytes were encoded.
    fn check(text: &str, bytes_per_token: usize) -> (bool, usize) {
        let mut encoded = 0;
        let outcome = check_start(text, "prompt", 4096, |start| {
            encoded += start.len();
            Ok(start.len() / bytes_per_token)
        });
        (outcome.is_ok(), encoded)
    }

    #[test]
    fn the_work_to_refuse_a_prompt_does_not_grow_with_it() {
        for letter in ["a", "語"] {
            let (passes, encoded) = check(&letter.repeat(7_900_000), 4);
            assert!(!passes && encoded < 40_000);
            assert_eq!(check(&letter.repeat(79_000), 4), (false, encoded));
        }
    }

    #[test]
    fn a_prompt_that_fits_passes_however_long_its_tokens_are() {
        assert_eq!(check(&"a".repeat(4 * 4096), 4), (true, 0));
        assert!(check(&" ".repeat(128 * 4096), 128).0);
    }
}
