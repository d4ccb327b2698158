//! Loads a model that only samples, for requests that are not known in advance.

use ferl_base::{Error, Result};
use ferl_config::{BackboneChoice, Dtype, ModelSettings};
use ferl_protocol::{Output, Role, Worker};
use ferl_rollout::formats::ChosenFormat;
use ferl_serve::ServedModel;

use crate::plan::{self, Hardware, HardwareHints, Models, SamplingLoad, Workload};
use crate::{Host, Reporter, Summary};

/// Caps the default context, in tokens. Many models allow more than a small machine has memory for.
const USUAL_CONTEXT: usize = 16_384;
const MAX_SEQUENCES: usize = 256;

/// `model` is a hub name, or the folder of a model, an adapter, a checkpoint or a run.
pub fn load_to_serve(
    model: &str,
    context: Option<usize>,
    dtype: Option<Dtype>,
    backbone: BackboneChoice,
    format: Option<&str>,
    host: &dyn Host,
    reporter: &dyn Reporter,
) -> Result<(Box<dyn Worker>, ServedModel)> {
    let settings = ModelSettings { path: model.into(), backbone, ..Default::default() };
    let mut models = Models::default();
    models.add(Role::Actor, "model", &settings, Output::Tokens, false, host)?;
    let mut tokenizer = models.tokenizer(Role::Actor, None, &Default::default())?;
    models.attach_media(&mut tokenizer, &Default::default(), host)?;
    let folder = &models.actor().folder;
    let stop_tokens = models.eos_ids(&tokenizer);
    let vocabulary = folder.spec.vocabulary;
    let context = context.unwrap_or(folder.spec.max_positions.min(USUAL_CONTEXT));

    let mut summary = Summary::default();
    models.describe(&mut summary);
    summary.add("context", format!("{context} tokens"));
    let ChosenFormat { format, description, warning } =
        ChosenFormat::new(format, "--tool-call-parser", &tokenizer)?;
    summary.add("tool calls", description);
    warning.iter().for_each(|warning| reporter.warn(warning));
    let hints = HardwareHints { dtype, ..Default::default() };
    let hardware = Hardware::choose(&hints, host, &mut summary)?;
    let workload = Workload {
        sampling: Some(SamplingLoad {
            longest_prompt: 0,
            response_tokens: context,
            observation_tokens: 0,
            batches: vec![(MAX_SEQUENCES, 1)],
            max_sequences: Some(MAX_SEQUENCES),
            max_prefill_tokens: None,
            memory_share: None,
            keeps_turns: false,
        }),
        ..Workload::unsampled(context, 1)
    };
    // The plan's own remedies are settings of training.
    let spec = plan::fit(&hardware, &mut models, &workload, &mut summary).map_err(|error| {
        let remedy = "lower --max-model-len, give --dtype bfloat16, or choose a smaller model";
        Error::new(model, &error.problems()[0].cause, remedy)
    })?;
    reporter.summary(&summary);
    let (name, tokenizer) = (model.into(), tokenizer.into());
    let separates_reasoning = !format.has_think_tags();
    let served = ServedModel {
        name,
        tokenizer,
        stop_tokens,
        format,
        separates_reasoning,
        vocabulary,
        context,
    };
    Ok((models.load(&spec, host)?, served))
}
