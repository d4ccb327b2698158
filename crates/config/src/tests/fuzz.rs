//! The parsers on generated text. `PROPTEST_CASES=100000` searches further.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::Value;

use super::*;
use crate::syntax::overrides::parse_value;
use crate::yaml;

const TEXT: &str = "(no|null|1_0|0x1|<<|---|\\$\\{|[\\\\${}\\[\\]'\" \n\r\t:#,.&*!|>?é1\u{a0}\u{85}\u{2028}\u{feff}\u{1}“”-]){0,7}";

fn any_value() -> impl Strategy<Value = Value> {
    let leaf = prop_oneof![
        Just(Value::Null),
        any::<bool>().prop_map(Value::from),
        any::<i64>().prop_map(Value::from),
        any::<f64>().prop_map(Value::from),
        TEXT.prop_map(Value::from),
    ];
    leaf.prop_recursive(3, 8, 3, |inner| {
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..3).prop_map(Value::from),
            prop::collection::vec((TEXT, inner), 0..3).prop_map(Value::from_iter),
        ]
    })
}

/// In Hydra's syntax, where backslashes are doubled only in front of a quote.
fn as_argument(value: &Value) -> String {
    let quoted = |text: &str| {
        let doubled = |part: &str| format!("{part}{}", &part[part.trim_end_matches('\\').len()..]);
        format!("'{}'", Vec::from_iter(text.split('\'').map(doubled)).join("\\'"))
    };
    let pair = |(key, value): (&String, _)| format!("{}:{}", quoted(key), as_argument(value));
    match value {
        Value::String(text) => quoted(text),
        Value::Array(items) => {
            format!("[{}]", Vec::from_iter(items.iter().map(as_argument)).join(", "))
        }
        Value::Object(map) => format!("{{{}}}", Vec::from_iter(map.iter().map(pair)).join(",")),
        other => other.to_string(),
    }
}

fn read_yaml(text: &str) -> ferl_base::Result<Value> {
    yaml::read("run.yaml".as_ref(), text, &|_, _| false)
}

fn blames_ferl<T>(result: ferl_base::Result<T>) -> bool {
    result.is_err_and(|error| error.to_string().contains("a fault in ferl"))
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn any_value_reads_back_from_an_argument(value in any_value()) {
        prop_assert_eq!(parse_value(&as_argument(&value)), Ok(value));
    }

    #[test]
    fn any_value_reads_back_from_yaml(value in any_value()) {
        prop_assert_eq!(read_yaml(&yaml::write(&value)), Ok(value));
    }

    #[test]
    fn any_yaml_gives_a_value_or_a_remedy(
        text in "(a: |- |\n  |<<: |&a |\\*a|!!str|%YAML|%TAG|\\\\u|\\.\\.\\.|---|[\\\\{}\\[\\]'\" \n\r\t:#,!|>?%é1+\u{a0}\u{85}\u{feff}-]){0,12}",
    ) {
        prop_assert!(!blames_ferl(read_yaml(&text)));
    }

    #[test]
    fn saved_settings_read_back_whatever_their_text(text in TEXT) {
        let mut resolved = resolve::<Settings>(&sources("")).unwrap();
        resolved.settings.model.custom_chat_template = Some(format!("x{text}"));
        resolved.settings.model.override_config.insert("a".into(), text.into());
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, resolved.to_yaml()).unwrap();
        let again = resolve(&Sources { file: Some(file.path().into()), ..Sources::default() });
        prop_assert_eq!(again.map(|again| again.settings), Ok(resolved.settings));
    }

    #[test]
    fn any_arguments_give_settings_or_a_remedy(
        arguments in prop::collection::vec((
            r"[+~]?(rollout\.n|actor|trainer\.logger|model\.override_config(\.a)?|[a.é]{0,4})",
            r#"(\$\{|\$\{a\}|oc\.select:|oc\.env:|rollout\.n|model\.override_config|null|[\\{}\[\]'",:.=aé1_ ]){0,9}"#,
        ), 1..4),
    ) {
        let mut sources = sources("");
        sources.overrides.extend(arguments.iter().map(|(key, value)| format!("{key}={value}")));
        prop_assert!(!blames_ferl(resolve::<Settings>(&sources)));
    }
}
