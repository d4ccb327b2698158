//! The command line's grammar and help.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use clap::builder::{PathBufValueParser, PossibleValuesParser, TypedValueParser};
use clap::error::ErrorKind;
use clap::{Args, CommandFactory, FromArgMatches, Parser, Subcommand, ValueEnum, value_parser};
use ferl_config::{BackboneChoice, Dtype, Sources, config_file, recipe_names};

/// Trains language models with reinforcement learning, from verl's settings, data and plug-ins.
#[derive(Debug, Parser)]
#[command(name = "ferl", version, args_override_self = true)]
#[command(after_help = "Examples:
  ferl data gsm8k --output data/gsm8k
  ferl train --recipe grpo model.path=Qwen/Qwen2.5-0.5B-Instruct \\
      data.train_files=data/gsm8k/train.parquet data.val_files=data/gsm8k/test.parquet
  ferl export checkpoints/verl_examples/gsm8k --output my-model --dtype bfloat16")]
pub enum Command {
    /// Train with reinforcement learning
    ///
    /// Ctrl-C saves a checkpoint and exits. The same command then goes on from it.
    #[command(after_help = "Examples:
  ferl train --recipe grpo model.path=MODEL data.train_files=train.parquet
  ferl train run.yaml actor.optim.lr=1e-6 'trainer.logger=[console,wandb]'
  ferl train run.yaml --dry-run > resolved.yaml")]
    Train(Run),

    /// Fine-tune on conversations
    #[command(after_help = "Example:
  ferl sft model.path=MODEL data.train_files=chats.parquet trainer.total_epochs=1")]
    Sft(Run),

    /// Score a model on data.val_files, and print the metrics as JSON
    ///
    /// A run's folder or checkpoint in place of CONFIG.yaml is scored with that run's settings.
    #[command(after_help = "Examples:
  ferl eval checkpoints/run
  ferl eval model.path=MODEL data.val_files=test.parquet \\
      rollout.val_kwargs.n=8 rollout.val_kwargs.temperature=0.7")]
    Eval(Run),

    /// Write one HTML page about runs, finished or not
    ///
    /// It has their curves, warnings, sampled responses and times, and the settings that differ.
    #[command(after_help = "Examples:
  ferl report checkpoints/run
  ferl report runs/* --output sweep.html")]
    Report(Report),

    /// Write a checkpoint as a plain Hugging Face model, with its adapter merged
    #[command(after_help = "Example:
  ferl export checkpoints/run/global_step_100 --output my-model --dtype bfloat16")]
    Export(Export),

    /// Serve a model over OpenAI's HTTP API
    ///
    /// It prints its base URL once it is ready. Ctrl-C stops it.
    #[command(after_help = "Examples:
  ferl serve HuggingFaceTB/SmolLM2-135M-Instruct
  ferl serve checkpoints/run --served-model-name policy --port 8080")]
    Serve(Serve),

    /// Prepare a dataset in verl's format
    #[command(subcommand)]
    Data(Data),

    /// Try ferl on this machine's first GPU, and write a report
    ///
    /// It checks each kernel, compares steps with transformers, and measures speed and memory, in
    /// at most eight minutes. It needs transformers, and no network.
    #[command(after_help = "Examples:
  ferl gpu-check
  ferl gpu-check decode profile --report speed.txt")]
    GpuCheck {
        /// Run only these: kernels, limits, families, methods, vision, staleness, learning, decode,
        /// attention, step, baseline, learner, memory, profile
        #[arg(value_name = "STAGE")]
        stages: Vec<String>,

        /// Where the report goes. Its JSON goes beside it, with the ending .json
        #[arg(long, value_name = "FILE", default_value = "gpu-check.txt")]
        report: PathBuf,
    },

    /// Print a shell's script for completing commands, flags, recipes and keys
    #[command(after_help = "Examples:
  ferl completions bash > ~/.local/share/bash-completion/completions/ferl
  ferl completions zsh > ~/.zfunc/_ferl
  ferl completions fish > ~/.config/fish/completions/ferl.fish")]
    Completions { shell: Shell },
}

#[derive(Debug, Args)]
pub struct Run {
    /// A YAML file of settings, and overrides in Hydra's syntax. The keys are verl's, with
    /// `actor_rollout_ref.` optional
    #[arg(value_name = "CONFIG.yaml | KEY=VALUE")]
    settings: Vec<String>,

    /// Start from a recipe's settings. The file and the overrides win over them
    #[arg(long, value_name = "NAME", value_parser = PossibleValuesParser::new(recipe_names()))]
    recipe: Option<String>,

    /// Check everything, print the plan and the resolved settings, and load no weights
    #[arg(long)]
    pub dry_run: bool,

    /// The folder of the settings file, as in verl [short: -cp]
    #[arg(long, value_name = "DIR")]
    config_path: Option<PathBuf>,

    /// The name of the settings file, as in verl [short: -cn]
    #[arg(long, value_name = "NAME")]
    config_name: Option<String>,
}

#[derive(Debug, Args)]
pub struct Report {
    /// Each run's trainer.default_local_dir
    #[arg(value_name = "RUN", required = true, value_parser = path())]
    pub runs: Vec<PathBuf>,

    /// Where the page goes
    #[arg(short, long, value_name = "FILE", default_value = "report.html", value_parser = path())]
    pub output: PathBuf,
}

#[derive(Debug, Args)]
pub struct Export {
    /// A run's folder, a global_step_N folder, a LoRA adapter or a model
    pub source: String,

    /// A new or empty folder
    #[arg(long, value_name = "DIR", value_parser = path())]
    pub output: PathBuf,

    /// The type of the weights
    #[arg(long, default_value = "float32")]
    pub dtype: DtypeName,

    /// The model to merge an adapter into, in place of the one that it names
    #[arg(long, value_name = "MODEL")]
    pub base_model: Option<String>,

    /// Whose code describes the model, as for model.backbone
    #[arg(long, default_value = "auto", value_parser = backbone())]
    pub backbone: BackboneChoice,
}

#[derive(Debug, Args)]
pub struct Serve {
    /// A model, a LoRA adapter, a global_step_N folder or a run's folder
    pub model: String,

    /// The address to listen on. With 0.0.0.0, other machines can connect
    #[arg(long, default_value = "127.0.0.1")]
    pub host: String,

    /// The port, or 0 for any that is free
    #[arg(long, default_value_t = 8000)]
    pub port: u16,

    /// The key that clients must send [default: $FERL_API_KEY, or none]
    #[arg(long, value_name = "KEY")]
    pub api_key: Option<String>,

    /// What clients call the model [default: MODEL]
    #[arg(long, value_name = "NAME")]
    pub served_model_name: Option<String>,

    /// The most tokens in a prompt and its response [default: the model's, up to 16384]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(2..))]
    pub max_model_len: Option<u32>,

    /// The most requests that may be running or waiting. Others get status 429
    #[arg(long, value_name = "N", default_value_t = 256, value_parser = value_parser!(u32).range(1..))]
    pub max_requests: u32,

    /// The most images in one request
    #[arg(long, value_name = "N", default_value_t = 32)]
    pub limit_images: usize,

    /// Let requests name the image files inside this folder [default: none]
    #[arg(long, value_name = "DIR")]
    pub allowed_local_media_path: Option<PathBuf>,

    /// Let requests name images by URLs on these hosts [default: none]
    #[arg(long, value_name = "HOST", num_args = 1.., value_delimiter = ',')]
    pub allowed_media_domains: Vec<String>,

    /// The format of the model's tool calls, such as hermes [default: the chat template's]
    #[arg(long, value_name = "FORMAT")]
    pub tool_call_parser: Option<String>,

    /// Return reasoning in <think> tags as reasoning_content, and not as content
    #[arg(long)]
    pub separate_reasoning: bool,

    /// The type to compute in [default: float32 on a CPU, bfloat16 on a GPU]
    #[arg(long)]
    pub dtype: Option<DtypeName>,

    /// Whose code computes the model, as for model.backbone
    #[arg(long, default_value = "auto", value_parser = backbone())]
    pub backbone: BackboneChoice,
}

#[derive(Debug, Clone, Copy, ValueEnum)]
pub enum DtypeName {
    #[value(alias = "fp32")]
    Float32,
    #[value(alias = "bf16")]
    Bfloat16,
}

#[derive(Debug, Clone, Copy, ValueEnum)]
pub enum Shell {
    Bash,
    Zsh,
    Fish,
}

#[derive(Debug, Subcommand)]
pub enum Data {
    /// Grade-school maths problems, as train.parquet and test.parquet
    #[command(after_help = "Examples:
  ferl data gsm8k --output data/gsm8k
  ferl data gsm8k --output data/gsm8k --train train.jsonl --test test.jsonl")]
    Gsm8k(Gsm8k),
}

#[derive(Debug, Args)]
pub struct Gsm8k {
    /// The folder to write to
    #[arg(long, value_name = "DIR", value_parser = path())]
    pub output: PathBuf,

    /// Rows with a question and an answer, in place of the hub's openai/gsm8k
    #[arg(long, value_name = "FILE", value_parser = path(), requires = "test")]
    pub train: Option<PathBuf>,

    /// Rows with a question and an answer, for the test split
    #[arg(long, value_name = "FILE", value_parser = path(), requires = "train")]
    pub test: Option<PathBuf>,
}

impl Command {
    /// Parses `arguments`, which lack the program's name. Help and the version arrive as errors.
    pub fn read(arguments: Vec<OsString>) -> Result<Self, clap::Error> {
        let spelt_out = arguments.into_iter().map(spell_out);
        let line = std::iter::once("ferl".into()).chain(spelt_out);
        Self::from_arg_matches(&Self::grammar().try_get_matches_from(line)?)
    }

    /// `doctor` is here for the help and the completions. Python runs it, without loading any Rust.
    pub fn grammar() -> clap::Command {
        let folder = clap::Arg::new("DIR").help("Where runs will be written [default: .]");
        let about = "Check Python, torch, devices, memory, disk, Ray and the extras";
        Self::command().subcommand(clap::Command::new("doctor").about(about).arg(folder))
    }
}

impl Run {
    pub fn sources(self) -> Result<Sources, clap::Error> {
        let (files, overrides): (Vec<_>, _) =
            (self.settings.into_iter()).partition(|argument| is_settings_file(argument));
        let named = config_file(self.config_path.as_deref(), self.config_name.as_deref());
        let mut files = files.into_iter().map(PathBuf::from).chain(named);
        let file = files.next();
        if let (Some(first), Some(second)) = (&file, files.next()) {
            let message = format!(
                "{} and {} are both settings files\nhint: give one, and name the other in its `defaults:` list\n",
                first.display(),
                second.display()
            );
            return Err(clap::Error::raw(ErrorKind::ArgumentConflict, message));
        }
        Ok(Sources { recipe: self.recipe, file, overrides, ..Sources::default() })
    }
}

impl From<DtypeName> for Dtype {
    fn from(dtype: DtypeName) -> Self {
        match dtype {
            DtypeName::Float32 => Self::Float32,
            DtypeName::Bfloat16 => Self::Bfloat16,
        }
    }
}

fn backbone() -> impl TypedValueParser<Value = BackboneChoice> {
    PossibleValuesParser::new(BackboneChoice::ALL.iter().map(|choice| choice.name()))
        .map(|name| BackboneChoice::from_name(&name).expect("one of the names"))
}

/// Hydra's short flags have two letters, which clap would read as two flags.
fn spell_out(argument: OsString) -> OsString {
    let long = |text: &str| {
        let (flag, value) = text.split_at(text.find('=').unwrap_or(text.len()));
        match flag {
            "-cp" => Some(format!("--config-path{value}")),
            "-cn" => Some(format!("--config-name{value}")),
            _ => None,
        }
    };
    (argument.to_str().and_then(long)).map_or(argument, OsString::from)
}

/// A sweep's folder may have `=` in its name, and a pipe has no extension.
fn is_settings_file(argument: &str) -> bool {
    let is_yaml = argument.ends_with(".yaml") || argument.ends_with(".yml");
    if argument.contains('=') {
        (is_yaml && Path::new(argument).is_file()) || Path::new(argument).is_dir()
    } else {
        is_yaml || argument.contains('/') || Path::new(argument).exists()
    }
}

/// Parses a path and expands its `~`, which the shell leaves alone in `--output=~/data`.
fn path() -> impl TypedValueParser<Value = PathBuf> {
    PathBufValueParser::new().map(|path| match (path.strip_prefix("~"), std::env::home_dir()) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => path,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sources(line: &str) -> Result<Sources, clap::Error> {
        match Command::read(line.split(' ').map(OsString::from).collect())? {
            Command::Train(run) => run.sources(),
            other => panic!("{other:?}"),
        }
    }

    #[test]
    fn flags_and_the_file_may_stand_anywhere() {
        let line = "train a=1 --recipe ppo ~b --dry-run run.yaml +c=d.yaml --recipe=dapo e=-1";
        let expected = Sources {
            recipe: Some("dapo".into()),
            file: Some("run.yaml".into()),
            overrides: ["a=1", "~b", "+c=d.yaml", "e=-1"].map(String::from).into(),
            ..Sources::default()
        };
        assert_eq!(sources(line).unwrap(), expected);
    }

    #[test]
    fn hydras_flags_choose_the_file_in_every_spelling() {
        for flags in [
            "--config-path conf --config-name run",
            "--config-path=conf --config-name=run.yaml",
            "-cp conf -cn run",
            "-cp=conf -cn=run",
        ] {
            let file = sources(&format!("train a=1 {flags} b=2")).unwrap().file;
            assert_eq!(file, Some("conf/run.yaml".into()), "{flags}");
        }
    }

    #[test]
    fn two_files_are_a_mistake() {
        for line in ["train a.yaml b.yaml", "train a.yaml -cn b"] {
            let message = sources(line).unwrap_err().to_string();
            assert!(message.contains("a.yaml and b.yaml"), "{message}");
        }
    }
}
