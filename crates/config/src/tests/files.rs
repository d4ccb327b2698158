use std::fs;
use std::path::Path;

use tempfile::TempDir;

use super::*;
use crate::config_file;

/// Writes the files into a new folder. The first is the one to load.
fn written(files: &[(&str, &str)]) -> (TempDir, Sources) {
    let folder = tempfile::tempdir().unwrap();
    for (name, text) in files {
        let path = folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
    let sources = Sources { file: Some(folder.path().join(files[0].0)), ..sources("") };
    (folder, sources)
}

#[test]
fn a_file_lies_between_the_recipe_and_the_overrides() {
    let text = "
hydra:
  searchpath: [file://verl/trainer/config]
  run: {dir: '${now:%Y}'}
defaults:
  - ppo_trainer
  - override hydra/job_logging: disabled
  - _self_
actor_rollout_ref:
  actor:
    _target_: verl.workers.config.FSDPActorConfig
    optim: &optim {lr: 1e-5, weight_decay: 0}
    use_kl_loss: yes
    ppo_epochs: ${...trainer.total_epochs}
  rollout: {n: 4, seed: 1_000}
critic:
  optim: {<<: *optim, lr: 0.5}
trainer:
";
    let (_folder, mut sources) = written(&[("run.yaml", text)]);
    sources.recipe = Some("dapo".into());
    sources.overrides.push("actor.optim.lr=0.25".into());
    let Resolved::<Settings> { settings, inert, .. } = resolved(&sources);
    let Settings { actor, critic, rollout, .. } = settings;
    assert_eq!((actor.clip_ratio_high, rollout.n, actor.optim.lr), (0.28, 4, 0.25));
    assert_eq!((actor.use_kl_loss, actor.ppo_epochs, rollout.seed), (true, 30, 1000));
    assert_eq!((critic.optim.lr, critic.optim.weight_decay), (0.5, 0.0));
    assert!(inert.is_empty());
}

#[test]
fn defaults_apply_in_their_order_and_in_their_packages() {
    let (_folder, sources) = written(&[
        (
            "run.yaml",
            "defaults: [base, data: small, opt@critic.optim: fast, size: big, optional extra: x, _self_, last.yaml]\n\
             rollout: {n: 2, seed: 2}",
        ),
        ("base.yaml", "defaults: [ppo_trainer]\nrollout: {n: 1, seed: 1, top_k: 1}"),
        ("data/small.yaml", "train_batch_size: 8"),
        ("opt/fast.yaml", "lr: 0.5"),
        ("size/big.yaml", "# @package _global_\ndata.max_prompt_length: 9"),
        ("last.yaml", "rollout: {n: 3}"),
    ]);
    let Settings { data, rollout, critic, .. } = resolved(&sources).settings;
    assert_eq!((rollout.n, rollout.seed, rollout.top_k), (3, 2, Some(1)));
    assert_eq!((data.train_batch_size, data.max_prompt_length, critic.optim.lr), (8, 9, 0.5));
}

#[test]
fn of_two_names_in_one_file_the_changed_one_wins() {
    for (old, new) in [(1.0, 0.5), (0.5, 1.0), (0.5, 0.5)] {
        let text = format!("actor: {{grad_clip: {old}, optim: {{clip_grad: {new}}}}}");
        let (_folder, sources) = written(&[("run.yaml", &text)]);
        assert_eq!(resolved::<Settings>(&sources).settings.actor.optim.clip_grad, 0.5);
    }
}

#[test]
fn a_faulty_file_is_named() {
    for (text, part) in [
        ("data:\n  a: 1\n b: 2", "line 3"),
        ("- a", "holds no mapping"),
        ("defaults: [missing]", "missing.yaml, which does not exist"),
        ("defaults: [run]", "includes itself"),
        ("defaults: 3", "cannot read \"3\""),
        ("data: {sead: 1}", "data.sead in "),
        ("actor: {optim: {lr: .inf}}", "give a number"),
        ("actor: {grad_clip: 2, optim: {clip_grad: 3}}", "keep only `actor.optim.clip_grad`"),
    ] {
        let (_folder, sources) = written(&[("run.yaml", text)]);
        assert_problem(&sources, &["run.yaml", part]);
    }
    // The file may have held the model's path, so its absence is not reported too.
    let missing = Sources { file: Some("missing.yaml".into()), ..Sources::default() };
    assert_problem(&missing, &["missing.yaml: cannot read the settings"]);
}

#[test]
fn config_path_and_name_choose_a_file() {
    let (folder, _) =
        written(&[("ppo_trainer.yaml", "defaults: [ppo_trainer, _self_]\nrollout: {n: 5}")]);
    let file = config_file(Some(folder.path()), None);
    assert_eq!(resolved::<Settings>(&Sources { file, ..sources("") }).settings.rollout.n, 5);
    let conf = Some(Path::new("conf"));
    assert_eq!(config_file(conf, Some("qwen2.5")), Some("conf/qwen2.5.yaml".into()));
    assert_eq!(config_file(None, Some("mine.yaml")), Some("mine.yaml".into()));
    let verls = Some("ppo_megatron_trainer.yaml");
    assert_eq!(config_file(Some(Path::new("./config")), verls), None);
    assert_eq!(config_file(None, verls), None);
    assert_eq!(config_file(None, None), None);
    // A mistyped folder must not pass for verl's defaults.
    assert_eq!(config_file(conf, None), Some("conf/ppo_trainer.yaml".into()));
}

#[test]
fn a_byte_order_mark_is_skipped_and_another_encoding_is_named() {
    let text = "\u{feff}data:\r\n  seed: 3\r\nrollout:\r\n  n: 5\r\n";
    let (_folder, sources) = written(&[("run.yaml", text)]);
    let Settings { data, rollout, .. } = resolved(&sources).settings;
    assert_eq!((data.seed, rollout.n), (Some(3), 5));

    let utf16 = Vec::from_iter(text.encode_utf16().flat_map(u16::to_le_bytes));
    fs::write(sources.file.as_ref().unwrap(), utf16).unwrap();
    assert_problem(&sources, &["run.yaml", "save it again as UTF-8"]);
}

#[test]
fn a_bare_value_has_verls_type_unless_its_key_takes_text() {
    let text = "
trainer: {default_local_dir: 1.10, project_name: no}
data: {train_files: [2024_01]}
model:
  override_config:
    a: [no, On, 'no', !!str yes, 1_000, '1_000', 1e-6, 0x10, 007, ~, None]
";
    let (_folder, sources) = written(&[("run.yaml", text)]);
    let Settings { trainer, data, model, .. } = resolved(&sources).settings;
    assert_eq!((&*trainer.default_local_dir, &*trainer.project_name), (Path::new("1.10"), "no"));
    assert_eq!(data.train_files, [Path::new("2024_01")]);
    assert_eq!(
        model.override_config["a"],
        serde_json::json!([false, true, "no", "yes", 1000, "1_000", 1e-6, 16, "007", null, "None"])
    );
}

/// Version 0.1.0 reads such words as text, and saves such text without quotes.
#[test]
fn a_bare_no_for_the_users_own_code_stays_text_with_a_warning() {
    let text = "
custom_reward_function: {reward_kwargs: {labels: [yes, 'no'], strict: false}}
data: {apply_chat_template_kwargs: {enable_thinking: no}}
";
    let (_folder, sources) = written(&[("run.yaml", text)]);
    let crate::Resolved { settings, warnings, .. } = resolved::<Settings>(&sources);
    assert_eq!(
        serde_json::json!(settings.reward.custom_reward_function.reward_kwargs),
        serde_json::json!({"labels": ["yes", "no"], "strict": false})
    );
    assert_eq!(settings.data.apply_chat_template_kwargs["enable_thinking"], false);
    assert!(matches!(&warnings[..], [one] if one.contains("labels in ") && one.contains("`yes`")));
}

#[test]
fn a_name_that_is_a_number_gives_the_folder_that_an_argument_does() {
    let (_folder, file) =
        written(&[("run.yaml", "trainer: {experiment_name: 1.10, project_name: 7}")]);
    let crate::Resolved { settings, warnings, .. } = resolved::<Settings>(&file);
    assert!(settings.trainer.default_local_dir.ends_with("7/1.1"));
    assert!(matches!(&warnings[..], [one] if one.contains("`1.10` is read as `1.1`")));
}

#[test]
fn prose_may_have_curly_quotes_and_other_spaces() {
    for text in ["“Yes” or “No”", "“你好”", "“", "Réponse\u{a0}:\u{a0}42", "答案\u{3000}"]
    {
        let (_folder, sources) =
            written(&[("run.yaml", &format!("model:\n  custom_chat_template: {text}"))]);
        assert_eq!(
            resolved::<Settings>(&sources).settings.model.custom_chat_template.unwrap(),
            text
        );
    }
}

#[test]
fn yaml_may_be_laid_out_as_people_type_it() {
    for text in [
        "---\ndata:   \n\n  train_files: [\n    a,  # first\n    b,\n]\n---\n",
        "data:\r  train_files:\r  - a\r  - \"b\"",
        "{\"data\": {\"train_files\":\t[\"a\", \"b\"]}}",
        "data.train_files:\n  - a\n  - >-\n    b",
    ] {
        let (_folder, sources) = written(&[("run.yaml", text)]);
        assert_eq!(
            resolved::<Settings>(&sources).settings.data.train_files,
            ["a", "b"].map(Path::new)
        );
    }
}

#[test]
fn a_slip_in_typing_is_named_with_its_line() {
    for (text, part) in [
        ("data:\n\tseed: 1", "line 2: is indented with a tab"),
        ("data:\n  seed: 1\n\tshuffle: no", "line 3: is indented with a tab"),
        ("data:\n\u{a0}\u{a0}seed: 1", "line 2: has a no-break"),
        ("data:\n  seed:\u{a0}1\n  shuffle: no", "line 2: has a no-break"),
        ("model:\n  path: “m”", "line 2: has curly quotes"),
        ("model:\n  override_config: {a:1}", "line 2: `a:...` is read as a key"),
        ("data: {seed: 1}\ndata: {shuffle: no}", "line 2: `data` is given twice"),
        ("data: {seed: 1}\n---\nrollout: {n: 2}", "line 3: begins a second document"),
        ("data:\n  train_files: *gsm", "line 2: `*gsm...` names no anchor"),
        ("model:\n  custom_chat_template: {{ x }}", "line 2: has a key that is not text"),
    ] {
        let (_folder, sources) = written(&[("run.yaml", text)]);
        assert_problem(&sources, &["run.yaml", part]);
    }
}

#[test]
fn what_would_grow_without_bound_is_refused() {
    let doubling = |line: fn(usize) -> String| String::from_iter((1..50).map(line));
    let aliases = doubling(|n| format!("a{n}: &a{n} [*a{0}, *a{0}]\n", n - 1));
    let references = doubling(|n| format!("a{n}: ${{a{0}}}${{a{0}}}\n", n - 1));
    for (text, part) in [
        ("#".repeat(5_000_000), "is larger than 4 MB"),
        (format!("a: {}", "[".repeat(100_000)), "more than 64 levels"),
        (format!("model: {{override_config{}: 1}}", ".a".repeat(70)), "more than 64 levels"),
        (format!("a0: &a0 {}\n{aliases}", "x".repeat(1000)), "its aliases make the file larger"),
        (
            format!("a0: ''\n{references}model: {{custom_chat_template: '${{a49}}'}}"),
            "1000 references",
        ),
    ] {
        let (_folder, sources) = written(&[("run.yaml", &text)]);
        assert_problem(&sources, &["run.yaml", part]);
    }
    let dotted = format!("model.override_config{}=1", ".a".repeat(50_000));
    assert_problem(&sources(&dotted), &["more than 64 levels"]);
}
