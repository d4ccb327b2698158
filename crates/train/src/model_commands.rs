//! Commands that need a model and no run.

use std::fs;
use std::path::Path;

use ferl_base::{Error, IoContext, Problems, Result};
use ferl_config::{BackboneChoice, Dtype, ModelSettings};
use ferl_data::Tokenizer;
use ferl_model::add_tower;
use ferl_protocol::{Output, Role, Score, Sequence};

use crate::plan::{self, Hardware, HardwareHints, Located, Models, Reading, Workload};
use crate::{Host, Summary};

/// Writes a run's folder, a checkpoint, an adapter or a model as a plain Hugging Face model.
/// `base_model` replaces the one that an adapter names.
pub fn export(
    source: &str,
    output: &Path,
    dtype: Dtype,
    base_model: Option<&str>,
    backbone: BackboneChoice,
    host: &dyn Host,
) -> Result<()> {
    if fs::read_dir(output).is_ok_and(|mut entries| entries.next().is_some()) || output.is_file() {
        let remedy = "give --output a new or empty folder";
        return Err(Error::new(output.display(), "this already exists", remedy));
    }
    let overrides = Default::default();
    let mut located =
        Located::find(source, "the source", Reading::new(backbone, &overrides), base_model, host)?;
    if base_model.is_some() && located.adapter.is_none() {
        let cause = format!("{source} is a whole model, with no adapter to merge");
        return Err(Error::new("--base-model", cause, "leave the option out"));
    }
    located.fetch_weights(host)?;
    // A tower that ferl cannot load is copied as it is, unless the adapter changes it.
    if let (Err(no_tower), Some(adapter)) = (add_tower(&mut located.folder), &located.adapter) {
        adapter.check_without_tower(&located.folder, &no_tower)?;
    }
    let tokenizer = Tokenizer::load(&located.tokenizer_folder, None, &Default::default())?;
    let parent =
        output.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
    fs::create_dir_all(parent).at(parent, "make the folder")?;
    let scratch = tempfile::tempdir_in(parent).at(parent, "make a folder")?;
    let partial = scratch.path().join("model");
    let (adapter, precision) = (located.adapter.as_ref(), plan::precision(dtype));
    ferl_worker::export(&located.folder, located.output(), adapter, precision, &partial)?;
    tokenizer.save(&partial)?;
    fs::rename(&partial, output).at(output, "publish the model")
}

/// The learner's log-prob of each response token, in f32.
pub fn log_probs(
    model: &str,
    prompts: Vec<Vec<u32>>,
    responses: Vec<Vec<u32>>,
    temperature: f64,
    host: &dyn Host,
) -> Result<Vec<Vec<f32>>> {
    let mut summary = Summary::default();
    let settings = ModelSettings { path: model.into(), ..Default::default() };
    let mut models = Models::default();
    models.add(Role::Actor, "model", &settings, Output::Tokens, false, host)?;
    let vocabulary = models.actor().folder.spec.vocabulary;
    check_sequences(&prompts, &responses, vocabulary, temperature)?;

    let longest = |part: &[Vec<u32>]| part.iter().map(Vec::len).max().unwrap_or(1);
    let workload = Workload::unsampled(longest(&prompts) + longest(&responses), prompts.len());
    let hints = HardwareHints { dtype: Some(Dtype::Float32), ..Default::default() };
    let hardware = Hardware::choose(&hints, host, &mut summary)?;
    let spec = plan::fit(&hardware, &mut models, &workload, &mut summary)?;
    let mut worker = models.load(&spec, host)?;
    let sequences = (prompts.into_iter().zip(responses))
        .map(|(prompt, response)| Sequence::new(prompt.into(), response.into()))
        .collect();
    let scores =
        worker.score(Score { role: Role::Actor, sequences, temperature: temperature as f32 })?;
    Ok(scores.into_iter().map(|scores| scores.values).collect())
}

fn check_sequences(
    prompts: &[Vec<u32>],
    responses: &[Vec<u32>],
    vocabulary: usize,
    temperature: f64,
) -> Result<()> {
    let (mut problems, all) = (Problems::default(), || prompts.iter().chain(responses));
    let mut refuse =
        |subject, cause, remedy: &str| problems.add(Error::new(subject, cause, remedy));
    if prompts.len() != responses.len() {
        let remedy = "give one response for each prompt";
        refuse("response_ids", "there are not as many as prompts", remedy);
    }
    if all().any(Vec::is_empty) {
        refuse("ids", "a prompt or a response is empty", "give each at least one token");
    }
    if all().flatten().any(|&id| id as usize >= vocabulary) {
        refuse("ids", "one is beyond the vocabulary", &format!("use ids below {vocabulary}"));
    }
    if temperature <= 0.0 || temperature.is_nan() {
        refuse("temperature", "it is not positive", "use 1 for the model's own distribution");
    }
    problems.finish()
}
