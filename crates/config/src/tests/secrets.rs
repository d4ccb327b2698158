//! What is kept out of saved settings, errors and comparisons. Every secret here holds `CANARY`.

use ferl_base::Problems;
use serde_json::{Value, json};

use super::*;
use crate::resolve::resolve_in;
use crate::secrets::Environment;
use crate::{ChangeKind, changes, read_saved, scrub};

const KWARGS: &str = "reward.custom_reward_function.reward_kwargs";
const VARIABLES: &str = "ray_kwargs.ray_init.runtime_env.env_vars";
const ENVIRONMENT: &str = "JUDGE=CANARY-one PIN=73102946 S=0.5 SHLVL=1 MODE=strict TINY=x7 \
                           HOME=/tmp USER=alexandra RUN=experiment-12 WHICH=JUDGE";

fn outcome(environment: &str, sources: &Sources) -> Result<Resolved<Settings>, String> {
    let pairs = environment.split_whitespace().filter_map(|pair| pair.split_once('='));
    let environment = Environment(pairs.map(|(name, value)| (name.into(), value.into())).collect());
    let mut problems = Problems::default();
    let resolved = resolve_in(&environment, sources, &mut problems);
    problems.finish().map(|()| resolved).map_err(|error| error.to_string())
}

/// In `line`, `;` ends an argument, `K` stands for the reward's arguments and `V` for Ray's variables.
fn arguments(line: &str) -> Sources {
    let mut sources = sources("");
    let line = line.replace("K.", &format!("{KWARGS}.")).replace("V.", &format!("{VARIABLES}."));
    sources.overrides.extend(line.split_terminator(';').map(|it| it.trim().to_owned()));
    sources
}

#[track_caller]
fn given(line: &str) -> Resolved<Settings> {
    outcome(ENVIRONMENT, &arguments(line)).unwrap()
}

fn again(saved: &str, environment: &str, line: &str) -> Result<Resolved<Settings>, String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, saved).unwrap();
    outcome(environment, &Sources { file: Some(file.path().into()), ..arguments(line) })
}

fn kwargs(tree: &Value) -> &Value {
    crate::schema::pick(tree, KWARGS).unwrap()
}

#[test]
fn a_value_from_the_environment_is_saved_as_its_reference() {
    for (line, expected) in [
        ("K.a=${oc.env:JUDGE}", json!("${oc.env:JUDGE}")),
        ("K.a=${oc.env:JUDGE,CANARY-default}", json!("${oc.env:JUDGE}")),
        ("K.a=x7-${oc.env:TINY}", json!("x7-${oc.env:TINY}")),
        ("K.a=${oc.env:S}", json!("${oc.env:S}")),
        ("K.a=${oc.env:${oc.env:WHICH}}", json!("${oc.env:JUDGE}")),
        ("K.a=<${b}>; b=${c}!; c=${oc.env:TINY}", json!("<${oc.env:TINY}!>")),
        ("K.a=${b}; b={c:[1,'${oc.env:TINY}']}", json!({"c": [1, "${oc.env:TINY}"]})),
        (r"K.a='\${b}\\${oc.env:TINY}'", json!(r"\${b}\\${oc.env:TINY}")),
        ("K.a={auth:'Bearer ${oc.env:JUDGE}'}", json!({"auth": "Bearer ${oc.env:JUDGE}"})),
        (
            "reward_manager.name=batch; reward.reward_kwargs.a=${oc.env:TINY}",
            json!("${oc.env:TINY}"),
        ),
        // The shell has expanded these.
        ("K.a=CANARY-one", json!("${oc.env:JUDGE}")),
        ("K.a=[http://h/v1/CANARY-one/x]", json!(["http://h/v1/${oc.env:JUDGE}/x"])),
        ("K.a=redis://me:CANARY-one@h", json!("redis://me:${oc.env:JUDGE}@h")),
    ] {
        let resolved = given(line);
        assert_eq!(kwargs(&resolved.shown())["a"], expected, "{line}");
        let saved = resolved.to_yaml();
        assert!(!saved.contains("CANARY"), "{line}");
        assert_eq!(again(&saved, ENVIRONMENT, "").unwrap().settings, resolved.settings, "{line}");
        assert!(again(&saved, "", "").unwrap_err().contains("needs the environment variable"));
    }
}

#[test]
fn every_free_form_section_keeps_its_secrets() {
    for section in Settings::vocabulary().fields.iter().filter(|field| field.is_free_form()) {
        let saved = given(&format!("{}.a=${{oc.env:JUDGE}}", section.key)).to_yaml();
        assert!(saved.contains("${oc.env:JUDGE}") && !saved.contains("CANARY"), "{}", section.key);
    }
}

#[test]
fn any_other_secret_is_named_when_it_is_missing() {
    for line in [
        "K.api_key=CANARY",
        "K.headers.X-Api-Key=CANARY",
        "K.judges=[{accessToken:CANARY}]; K.judges.0.accessToken=CANARY2",
        "K.credentials={user:CANARY,code:[CANARY]}",
        "K.openai_key=CANARY0123456789ab",
        "K.judge=sk-CANARY0123456789",
        "K.password=CANARY${oc.env:TINY}-long",
        "K.password=4711",
        "K.api_key_judge=CANARY",
        "K.OPENAI_API_KEY_BACKUP=CANARY",
        "K.headers=['Authorization: Bearer CANARY-12']",
        "K.args='--port 1 --api-key CANARY12'",
        r#"K.client='{"api_key":"CANARY12"}'"#,
        "K.dsn='host=db password=CANARY12'",
        "K.note='use sk-CANARY0123456789 here'",
        "K.code=73102946",
        "K.url=postgres://me:CANARY@x@db/rows",
        "K.url='https://h/v1?a=1&key=CANARY&b=2'",
        "V.HF_TOKEN=CANARY",
        "V.ANYTHING=4711",
        "ray_init.runtime_env.pip=[git+https://CANARY0123456789@h/r]",
        "ray_init.address=ray://me:CANARY@h:1",
    ] {
        let resolved = given(line);
        let saved = resolved.to_yaml();
        let shown = format!("{saved}{}", resolved.shown());
        assert!(!["CANARY", "4711", "73102946"].iter().any(|it| shown.contains(it)), "{line}");
        let error = again(&saved, "", "").unwrap_err();
        assert!(error.contains("was not saved") && error.contains("=VALUE"), "{error}");
        assert_eq!(again(&saved, ENVIRONMENT, line).unwrap().settings, resolved.settings);
    }
}

#[test]
fn all_missing_secrets_are_named_at_once_and_can_be_given_singly() {
    let resolved = given("K.token=CANARY-a; K.b=[{c:1,d:'is ${...token}'}]; V.JUDGE=CANARY-one");
    let saved = resolved.to_yaml();
    assert!(!saved.contains("CANARY"));
    let error = again(&saved, "", "").unwrap_err();
    for part in [format!("add {KWARGS}.token="), format!("add {KWARGS}.b.0.d="), "JUDGE".into()] {
        assert!(error.contains(&part), "{error}");
    }
    let again = again(&saved, ENVIRONMENT, "K.token=CANARY-a; K.b.0.d=is CANARY-a");
    assert_eq!(again.unwrap().settings, resolved.settings);
}

#[test]
fn ordinary_values_are_shown() {
    let resolved = given(
        "K.scale=0.5; K.n=1; K.mode=strict; K.db=/tmp/alexandra/db; K.eos_token=END; K.token=<a>; \
         K.answer_key=answer; K.max_token=4096; K.use_auth_token=true; K.api_key=EMPTY; \
         K.url='ssh://git@h:22/r?a=b'; K.log=experiment-12.txt; K.target_token=Paris; \
         K.api_key_file=key.txt; K.rule='max_token=4096, key=answer12'; model.path=hf_Qwen2_7B_instruct; \
         trainer.experiment_name=${oc.env:RUN}; V.UNSET=null",
    );
    assert_eq!(resolved.shown(), json!(resolved.settings));
}

#[test]
fn an_options_name_is_no_secret_just_because_a_variable_has_it_too() {
    let environment = "MODE=strict_v1 WANDB_MODE=disabled DB_PASSWORD=swordfish";
    let shown = outcome(environment, &arguments("K.a=strict_v1; K.b=disabled; K.c=swordfish"));
    let expected = json!({"a": "strict_v1", "b": "disabled", "c": "${oc.env:DB_PASSWORD}"});
    assert_eq!(kwargs(&shown.unwrap().shown()), &expected);
}

#[test]
fn no_error_quotes_a_secret() {
    for line in [
        "K.api_key=CANARY,2",
        "K.a={CANARY}",
        "K.a='CANARY",
        "K.a='x'CANARY",
        "K.api_key=CANARY${x",
        "K.api_key=; CANARY",
        "K.api key=CANARY",
        "custom_reward_function.reward_kwargs='{api_key: CANARY}'",
        "custom_reward_function=CANARY",
        "rollout.n=${oc.env:JUDGE}",
        "rollout.n=${K.token}; K.token=CANARY-b",
        "rollout.agent.function={api_key:CANARY}",
        "async_training.token=CANARY",
        "reward.sandbox_fusion.url=https://me:CANARY@h/run",
    ] {
        let error = outcome(ENVIRONMENT, &arguments(line)).unwrap_err();
        assert!(!error.contains("CANARY"), "{line}: {error}");
    }
    for file in ["rollout: {agent: {kwargs: {token:CANARY}}}", "password: *CANARY"] {
        assert!(!again(file, "", "").unwrap_err().contains("CANARY"), "{file}");
    }
}

#[test]
fn other_text_is_scrubbed_of_the_secrets_that_were_read() {
    given(r"K.a=${oc.env:JUDGE}; K.auth=Basic CANARY-c; K.password='CAN\ARY'; V.DEBUG=WARN");
    given(
        "V.PYTHONPATH=/nowhere/project-2031:/lib; V.B=Qwen2.5-7B:CANARY-d; model.path=Qwen2.5-7B",
    );
    assert_eq!(
        scrub("project-2031 Qwen2.5-7B CANARY-d"),
        "project-2031 Qwen2.5-7B ${secret:unsaved}"
    );
    assert_eq!(
        scrub(r"WARN 401: 'CANARY-one', CANARY-c and 'CAN\\ARY' at https://a:b@h"),
        "WARN 401: '${oc.env:JUDGE}', ${secret:unsaved} and '${secret:unsaved}' at https://a:${secret:unsaved}@h"
    );
}

fn differences(old: &Value, new: &str) -> Vec<(ChangeKind, String)> {
    let changes = changes(old, &given(new).shown());
    changes.iter().map(|change| (change.kind, change.to_string())).collect()
}

#[test]
fn a_secret_that_changed_is_no_difference() {
    for (old, new) in [
        ("K.a=CANARY-old", "K.a=${oc.env:JUDGE}"),
        ("K.a=${oc.env:JUDGE}", "K.a=${oc.env:TINY}"),
        ("K.a=http://h/${oc.env:TINY}/x", "K.a=http://h/CANARY-one/x"),
        ("K.api_key=CANARY-old; V.A=1", "K.api_key=CANARY-new; V.A=2; V.B=3"),
        ("K.api_key=CANARY-old", ""),
        ("K.api_keys=[CANARY-old]", "K.api_keys=[CANARY-1,CANARY-2]"),
        ("", "K.headers.cookie=CANARY; trainer.resume_mode=disable"),
        ("K.a=redis://me:CANARY-old@h", "K.a=redis://me:CANARY-new@h"),
    ] {
        // An earlier release saved the secrets themselves.
        for old in [given(old).shown(), json!(given(old).settings)] {
            assert_eq!(differences(&old, new), [], "{new}");
        }
    }
}

#[test]
fn every_other_change_has_its_kind() {
    use ChangeKind::*;
    for (old, new, kind) in [
        ("K.scale=0.25", "K.scale=0.5", Learning),
        ("K.n=2", "K.n=1", Learning),
        ("K.mode=lax", "K.mode=strict", Learning),
        ("K.a=http://one/${oc.env:JUDGE}", "K.a=http://two/${oc.env:JUDGE}", Learning),
        ("K.a=CANARY-old; K.n=1", "K.n=1", Learning),
        ("", "actor.optim.lr=1e-5", Learning),
        ("", "data.val_files=a", Learning),
        ("", "trainer.total_epochs=2", Length),
        ("", "critic.model.enable_gradient_checkpointing=true", Resources),
        ("", "trainer.deadlines.stall_s=1", Resources),
        ("", "trainer.logger=[wandb]", Resources),
    ] {
        let found = differences(&json!(given(old).settings), new);
        assert!(
            matches!(&found[..], [(it, text)] if *it == kind && !text.contains("CANARY")),
            "{found:?}"
        );
    }
    assert_eq!(differences(&given("").shown(), "rollout.n=2")[0].1, "rollout.n: 1 -> 2");
    let kept = differences(&given("K.a=two words; K.n=1").shown(), "K.a=two words; K.n=2");
    assert!(kept[0].1.ends_with(r#"{"a":"two words","n":1} -> {"a":"two words","n":2}"#));
}

#[test]
fn an_earlier_releases_file_is_read_without_anything_that_may_be_a_secret() {
    let resolved = given("K.a=a long rubric; K.scale=0.5; V.A=b; trainer.project_name=my-project");
    let read = |text: &str| read_saved("settings.yaml".as_ref(), text).unwrap();
    assert_eq!(read(&resolved.to_yaml()), resolved.shown());

    let old = read(&crate::yaml::write(&json!(resolved.settings)));
    assert_eq!(*kwargs(&old), json!({"a": "${secret:unsaved}", "scale": 0.5}));
    assert_eq!(old["trainer"], resolved.shown()["trainer"]);
    assert_eq!(old["ray_kwargs"], resolved.shown()["ray_kwargs"]);
}

#[test]
fn a_key_is_given_by_the_caller_or_by_a_file_but_not_by_a_recipe() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "rollout: {temperature: 1.0, top_p: 0.5, top_k: null}").unwrap();
    let line = "actor_rollout_ref.rollout.top_p=1 rollout.prompt_length=9";
    let sources = Sources { file: Some(file.path().into()), ..with_recipe("grpo", line) };
    let resolved = resolve::<Settings>(&sources).unwrap();
    for (key, expected) in [
        ("rollout.n", (false, false)),
        ("rollout.top_k", (false, false)),
        ("rollout.temperature", (true, false)),
        ("rollout.top_p", (true, true)),
        ("data.max_prompt_length", (true, true)),
    ] {
        assert_eq!((resolved.is_given(key), resolved.is_given_by_caller(key)), expected, "{key}");
    }
}
