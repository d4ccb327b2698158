//! What the settings of `ferl eval` mean, where they were written with training in mind.

use std::path::Path;

use ferl_base::{Error, Problems, Result};
use ferl_config::{Resolved, Settings, resolve_partly};
use ferl_protocol::SamplingParams;
use ferl_runs::{Checkpoint, METRICS, REWARD_FUNCTION, SETTINGS, latest_in};
use serde_json::{Map, Value};

use crate::Job;

/// Lets a folder stand in place of the settings file. A run, one of its checkpoints and its
/// `settings.yaml` all mean the trained model, validated as the run would. Any other folder is a model.
pub(in crate::rl) fn point_at_run(job: &mut Job) -> Result<()> {
    let sources = &mut job.sources;
    let Some(named) = sources.file.clone() else { return Ok(()) };
    let parent = named.parent().map(|parent| Path::new(".").join(parent)).unwrap_or_default();
    let is_run = |folder: &Path| [SETTINGS, METRICS].iter().all(|it| folder.join(it).is_file());
    let (model, run) = match named {
        _ if is_run(&named) => (latest_in(&named), Some(named)),
        _ if named.is_dir() => (Some(named), is_run(&parent).then_some(parent)),
        _ if named.ends_with(SETTINGS) && is_run(&parent) => (latest_in(&parent), Some(parent)),
        _ => return Ok(()),
    };
    // The settings of `ferl sft` say nothing about sampling or rewards.
    let checkpoint = model.as_deref().and_then(Checkpoint::peek);
    let is_rl = checkpoint.as_ref().is_none_or(|checkpoint| checkpoint.command != "sft");
    sources.file = run.as_ref().filter(|_| is_rl).map(|run| run.join(SETTINGS));

    let path = model.as_deref().map(Path::to_string_lossy);
    let implied = [
        ("model.path", Value::from(path.unwrap_or_default())),
        // The checkpoint has the trained adapter in place of the one that the run began with.
        ("model.lora_adapter_path", Value::Null),
        // The run's own `0.jsonl` is the validation before training.
        ("trainer.validation_data_dir", Value::Null),
    ];
    let given = std::mem::take(&mut sources.values);
    sources.values = Map::from_iter(implied.map(|(key, value)| (key.into(), value)));
    sources.values.extend(given);
    let Settings { model: given, reward, .. } =
        resolve_partly(sources, &mut Problems::default()).settings;
    let has_reward = job.reward.is_some()
        || reward.custom_reward_function.path.is_some()
        || reward.reward_model.enable;
    match run {
        Some(run) if model.is_none() && given.path.is_empty() => Err(Error::new(
            run.display(),
            "this run has no checkpoint to score",
            "wait for its first checkpoint, or name the model to score with model.path",
        )),
        Some(run) if !has_reward && checkpoint.is_some_and(|it| it.had_input(REWARD_FUNCTION)) => {
            Err(Error::new(
                run.display(),
                "this run's reward was a function that was given to `ferl.train`",
                "call ferl.evaluate(config=RUN, reward=FUNCTION), or set reward.custom_reward_function.path",
            ))
        }
        _ => Ok(()),
    }
}

/// Reads `rollout.n`, `rollout.temperature` and the like as the same keys of `rollout.val_kwargs`,
/// unless they are there for training. Then they are listed as having no effect.
pub(in crate::rl) fn adopt_sampling(resolved: &mut Resolved<Settings>) -> Result<()> {
    let names = ["n", "temperature", "top_p", "top_k"];
    let val_key = |name: &str| format!("rollout.val_kwargs.{name}");
    let has_val_key = |name: &&str| resolved.is_given_by_caller(&val_key(name));
    // A file that has training data, or says how to validate, means these keys for training.
    let reads_file = resolved.settings.data.train_files.is_empty()
        && names.iter().all(|name| has_val_key(name) || !resolved.is_given(&val_key(name)));
    let is_asked =
        |key: &str| resolved.is_given_by_caller(key) || (reads_file && resolved.is_given(key));
    let is_stray = |name: &&str| is_asked(&format!("rollout.{name}")) && !has_val_key(name);
    let stray = Vec::from_iter(names.into_iter().filter(is_stray));

    if resolved.is_given_by_caller("data.train_files") {
        let shapes_sampling = stray.iter().find(|&&name| name != "n");
        return match shapes_sampling.filter(|_| !names.iter().any(has_val_key)) {
            Some(name) => Err(Error::new(
                format!("rollout.{name}"),
                "beside data.train_files it may be meant for training, or for this evaluation",
                format!(
                    "to sample with it, write rollout.val_kwargs.{name} and rollout.val_kwargs.n; \
                     for one greedy response, add rollout.val_kwargs.temperature=0"
                ),
            )),
            None => {
                resolved.inert.extend(stray.iter().map(|name| format!("rollout.{name}")));
                Ok(())
            }
        };
    }
    let samples = !stray.is_empty() && !has_val_key(&"temperature");
    let rollout = &mut resolved.settings.rollout;
    for name in &stray {
        match *name {
            "n" => rollout.val_kwargs.n = rollout.n,
            "top_p" => rollout.val_kwargs.top_p = rollout.top_p,
            "top_k" => rollout.val_kwargs.top_k = rollout.top_k,
            _ => {}
        }
    }
    // `rollout.n=1` alone asks for nothing that one greedy response does not give.
    let needs_variety = rollout.val_kwargs.temperature == 0.0 && (stray != ["n"] || rollout.n > 1);
    if samples && (needs_variety || stray.contains(&"temperature")) {
        rollout.val_kwargs.temperature = if rollout.do_sample { rollout.temperature } else { 0.0 };
    }
    Ok(())
}

/// Fails if validation would draw the same response several times, and report the best of them.
pub(in crate::rl) fn check_varied(settings: &Settings) -> Result<()> {
    let sampling = &settings.rollout.val_kwargs;
    let is_greedy = SamplingParams::usable_temperature(sampling.temperature) == 0.0
        || sampling.top_k == Some(1);
    if !is_greedy || sampling.n == 1 {
        return Ok(());
    }
    Err(Error::new(
        "rollout.val_kwargs.n",
        format!("validation is greedy, so its {} responses would all be the same", sampling.n),
        "to sample them, set rollout.val_kwargs.temperature above 0, and no top_k of 1; \
         or set rollout.val_kwargs.n=1",
    ))
}
