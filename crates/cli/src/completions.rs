//! `ferl completions`: clap's script for commands, flags and recipes, with the settings' keys added.

use clap_complete::aot;
use ferl_config::{Settings, SftSettings};

use crate::arguments::{Command, Shell};

pub fn script(shell: Shell) -> String {
    let script = match shell {
        Shell::Bash => generate(aot::Bash) + include_str!("../completions/keys.bash"),
        Shell::Fish => generate(aot::Fish) + include_str!("../completions/keys.fish"),
        Shell::Zsh => generate(aot::Zsh).split_inclusive('\n').map(with_zsh_keys).collect(),
    };
    script
        .replace("@TRAIN_KEYS@", &keys::<Settings>())
        .replace("@SFT_KEYS@", &keys::<SftSettings>())
}

fn generate(generator: impl aot::Generator) -> String {
    let mut script = Vec::new();
    aot::generate(generator, &mut Command::grammar(), "ferl", &mut script);
    String::from_utf8_lossy(&script).into_owned()
}

/// The script must begin with `#compdef`, and calls itself at its end. So ours goes in between.
fn with_zsh_keys(line: &str) -> String {
    if line.starts_with("#compdef") {
        format!("{line}\n{}", include_str!("../completions/keys.zsh"))
    } else if line.starts_with("'*::settings") {
        line.replace(":_default'", ":_ferl_settings'")
    } else {
        line.into()
    }
}

fn keys<T: ferl_config::Command>() -> String {
    Vec::from_iter(T::vocabulary().fields.into_iter().map(|field| field.key)).join(" ")
}
