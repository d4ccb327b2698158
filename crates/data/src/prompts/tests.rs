use ferl_config::Truncation;
use serde_json::json;

use super::*;
use crate::message::message;
use crate::open_files;
use crate::testing::{assert_mentions, memory, message_of, tokenizer, write};

fn chatml() -> Arc<Tokenizer> {
    tokenizer("chatml.jinja", json!({}))
}

fn open(rows: impl IntoIterator<Item = Value>, settings: &DataSettings) -> Result<PromptSet> {
    PromptSet::open(memory(rows), settings, None, chatml(), Routing::default(), Scan::Head)
}

fn read(row: Value) -> Result<Prompt> {
    Ok(open([row], &DataSettings::default())?.get(&[0])?.remove(0))
}

fn texts(set: &PromptSet) -> Vec<String> {
    let prompts = set.get(&Vec::from_iter(0..set.len())).unwrap();
    let decode = |prompt: &Prompt| set.reader.tokenizer.decode(&prompt.ids, false).unwrap();
    prompts.iter().map(decode).collect()
}

fn raw(max_prompt_length: usize) -> DataSettings {
    DataSettings { prompt_format: PromptFormat::Raw, max_prompt_length, ..DataSettings::default() }
}

fn prompts<const N: usize>(texts: [&str; N]) -> [Value; N] {
    texts.map(|text| json!({"prompt": text}))
}

#[test]
fn every_form_of_a_prompt_keeps_its_question() {
    let asked = message("user", "[1] Why?");
    let parts = json!([{"type": "text", "text": "[1] "}, {"type": "text", "text": "Why?"}]);
    let rows = [
        json!({"prompt": [asked], "images": [], "agent_name": "single_turn_agent"}),
        json!({"prompt": "[1] Why?"}),
        json!({"prompt": json!([asked]).to_string()}),
        json!({"prompt": [asked.to_string()]}),
        json!({"prompt": [{"role": "user", "content": parts, "name": null}]}),
        json!({"raw_prompt": [asked]}),
    ];
    let set = open(rows, &DataSettings::default()).unwrap();
    assert_eq!(texts(&set), ["<|im_start|>user\n[1] Why?<|im_end|>\n<|im_start|>assistant\n"; 6]);
}

#[test]
fn a_prompt_that_would_be_lost_is_refused() {
    for (prompt, expected) in [
        (json!(null), "is null"),
        (json!([]), "has no messages"),
        (json!("[]"), "has no messages"),
        (json!(" "), "has an empty question"),
        (json!(7), "is a number"),
        (json!([message("User", "q")]), "has a message (number 1) with the role \"User\""),
        (json!("[{'role': 'user', 'content': 'q'}]"), "looks like messages"),
        (json!([{"from": "human", "value": "q"}]), "has a message (number 1) with no `role`"),
        (json!([{"role": "user", "content": null}]), "has a message (number 1) with no `content`"),
        (
            json!([message("human", "q")]),
            "has a message with the role \"human\" that the chat template leaves out",
        ),
    ] {
        assert_mentions(
            read(json!({"prompt": prompt})),
            &format!("rows, row 1: column `prompt` {expected}"),
        );
    }
    assert_mentions(read(json!({"question": "q"})), "is missing; the row has `question`");
}

#[test]
fn every_message_and_call_must_reach_the_model() {
    let call = json!({"function": {"name": "f", "arguments": "{}"}});
    let calling = json!({"role": "assistant", "content": "Wait.", "tool_calls": [call]});
    for (template, middle, expected) in [
        ("plain.jinja", calling, "a tool call"),
        ("chatml.jinja", message("observation", "4"), "a message with the role \"observation\""),
        ("chatml.jinja", message("system", "Late."), "a message with the role \"system\""),
    ] {
        let rows =
            memory([json!({"prompt": [message("user", "a"), middle, message("user", "b")]})]);
        let (settings, tokenizer) = (DataSettings::default(), tokenizer(template, json!({})));
        assert_mentions(
            PromptSet::open(rows, &settings, None, tokenizer, Routing::default(), Scan::All),
            &format!(
                "row 1: column `prompt` has {expected} that the chat template leaves out (message 2)"
            ),
        );
    }
}

#[test]
fn a_last_message_of_the_assistants_is_refused_or_continued() {
    let row = |last: Value| json!({"prompt": [message("user", "q"), last]});
    let unfinished = row(message("assistant", "It is "));
    assert_mentions(read(unfinished.clone()), "row 1: column `prompt` ends with the assistant's");

    let continued = |template, row| {
        let tokenizer = tokenizer(template, json!({"continue_final_message": true}));
        let settings = DataSettings::default();
        PromptSet::open(memory([row]), &settings, None, tokenizer, Routing::default(), Scan::All)
            .map(|set| texts(&set).remove(0))
    };
    assert!(continued("chatml.jinja", unfinished.clone()).unwrap().ends_with("assistant\nIt is "));
    assert!(continued("headers.jinja", unfinished).unwrap().ends_with("\n\nIt is"));
    assert!(continued("chatml.jinja", json!({"prompt": "q"})).unwrap().ends_with("assistant\n"));
    let calling = json!({"role": "assistant", "tool_calls": [{"name": "f", "arguments": {}}]});
    assert_mentions(continued("chatml.jinja", row(calling)), "row 1: the last message cannot be");
}

#[test]
fn what_needs_more_than_text_and_one_turn_is_refused_by_name() {
    assert_mentions(read(json!({"prompt": "q", "videos": ["a.mp4"]})), "column `videos`");
    assert_mentions(read(json!({"prompt": "q", "agent_name": "mine"})), "`tool_agent`");
    let picture = json!([{"role": "user", "content": [{"type": "image"}]}]);
    assert_mentions(read(json!({"prompt": picture})), "a part of type `image` with no file");
}

#[test]
fn extra_info_is_always_a_mapping() {
    let extra = |value| {
        read(json!({"prompt": "q", "extra_info": value})).map(|p| Value::from(p.extra_info))
    };
    assert_eq!(extra(json!({"index": 3})).unwrap(), json!({"index": 3}));
    assert_eq!(extra(json!(r#"{"index": 3}"#)).unwrap(), json!({"index": 3}));
    assert_eq!(extra(json!(null)).unwrap(), json!({}));
    assert!(read(json!({"prompt": "q"})).unwrap().extra_info.is_empty());
    assert_mentions(
        extra(json!("{index")),
        "row 1: column `extra_info` is text but not valid JSON",
    );
    assert_mentions(extra(json!([1])), "is a list, not a mapping");
}

#[test]
fn ground_truths_keep_their_type_and_gaps_are_located() {
    let row =
        |truth| json!({"prompt": "q", "data_source": "a", "reward_model": {"ground_truth": truth}});
    let truths = [json!("18"), json!(18), json!(null), json!({"sql": "[1]"})];
    let rows = truths.clone().map(row).into_iter().chain(prompts(["q"]));
    let set = open(rows, &DataSettings::default()).unwrap();
    let read = set.get(&[0, 1, 2, 3]).unwrap();
    assert_eq!(Vec::from_iter(read.into_iter().map(|p| p.ground_truth)), truths);
    let sources = &set.summary().data_sources;
    assert_eq!(sources["a"].first_row, "rows, row 1");
    assert_eq!(sources["a"].first_row_without_ground_truth.as_deref(), Some("rows, row 3"));
    assert_eq!(sources["unknown"].first_row, "rows, row 5");
    assert!(sources["a"].has_ground_truth && !sources["unknown"].has_ground_truth);
    assert_eq!(Vec::from_iter(&set.summary().columns), ["data_source", "prompt", "reward_model"]);

    let blank = open([json!(" "), json!([]), json!([""])].map(row), &DataSettings::default());
    assert!(!blank.unwrap().summary().data_sources["a"].has_ground_truth);
}

#[test]
fn a_flat_rows_answer_is_its_ground_truth() {
    let truth = |row| read(row).unwrap().ground_truth;
    assert_eq!(truth(json!({"Prompt": "q", "Answer": " 18 "})), "18");
    assert_eq!(truth(json!({"prompt": "q", "answer": "work", "ground_truth": 18})), 18);
    let both = json!({"prompt": "q", "answer": 1, "gold": 2, "reward_model": {"ground_truth": 3}});
    assert_eq!(truth(both.clone()), 3);

    let settings = DataSettings {
        answer_key: Some("gold".into()),
        default_data_source: "math".into(),
        ..DataSettings::default()
    };
    let prompt = open([both], &settings).unwrap().get(&[0]).unwrap().remove(0);
    assert_eq!((prompt.ground_truth, prompt.data_source), (json!(2), "math".into()));
    assert_mentions(open(prompts(["q"]), &settings), "row 1: column `gold` is missing");
}

#[test]
fn a_huge_prompt_is_refused_or_dropped_before_it_is_tokenised() {
    let row = json!({"prompt": "a ".repeat(5_000_000)});
    assert_mentions(
        read(row.clone()),
        "column `prompt` holds 10 MB of text, and the limit is 8 MB",
    );

    let filter = DataSettings { filter_overlong_prompts: true, ..raw(4) };
    assert_eq!(texts(&open([row.clone(), json!({"prompt": "q"})], &filter).unwrap()), ["q"]);
    assert_mentions(open([row], &filter), "the shortest has over 8 MB of text");
}

#[test]
fn overlong_prompts_are_refused_cut_or_dropped() {
    let rows = prompts(["abcdef", "abcd", "xy"]);
    assert_mentions(open(rows.clone(), &raw(4)), "row 1: column `prompt` has 6 tokens");

    let cut = open(rows.clone(), &DataSettings { truncation: Truncation::Left, ..raw(4) }).unwrap();
    assert_eq!(texts(&cut), ["cdef", "abcd", "xy"]);
    let summary = cut.summary();
    assert_eq!((summary.truncated, summary.lengths.longest, summary.lengths.mean()), (1, 6, 4.0));

    let filter = |limit| DataSettings { filter_overlong_prompts: true, ..raw(limit) };
    let filtered = open(rows.clone(), &filter(4)).unwrap();
    assert_eq!(texts(&filtered), ["abcd", "xy"]);
    assert_eq!((filtered.summary().rows, filtered.summary().dropped), (2, 1));
    assert_eq!(filtered.get(&[1]).unwrap()[0].location, "rows, row 3");
    assert_mentions(open(rows, &filter(1)), "dropped all 3 rows; the shortest has 2");
}

#[test]
fn tool_schemas_count_towards_the_limit() {
    let settings = DataSettings {
        filter_overlong_prompts: true,
        max_prompt_length: 32,
        ..DataSettings::default()
    };
    assert_eq!(open(prompts(["q"]), &settings).unwrap().len(), 1);
    let with_tools = tokenizer("chatml.jinja", json!({"tools": [{"name": "add"}]}));
    let set = PromptSet::open(
        memory(prompts(["q"])),
        &settings,
        None,
        with_tools,
        Routing::default(),
        Scan::Head,
    );
    assert_mentions(set, "every prompt is longer than 32");
}

#[test]
fn a_raw_prompt_is_its_only_message() {
    let row = |role| [json!({"prompt": [message(role, " a\n"), message("user", "b")]})];
    assert_eq!(texts(&open(prompts([" a\n"]), &raw(9)).unwrap()), [" a\n"]);
    assert_mentions(open(row("system"), &raw(9)), "would drop all but the first");
    assert_mentions(open(row("user"), &raw(9)), "would drop all but the first");
}

#[test]
fn a_custom_datasets_prepared_messages_come_first() {
    let row = [json!({"prompt": "stored", "raw_prompt": "prepared"})];
    let mut settings = raw(9);
    assert_eq!(texts(&open(row.clone(), &settings).unwrap()), ["stored"]);
    settings.custom_cls.path = Some("dataset.py".into());
    assert_eq!(texts(&open(row, &settings).unwrap()), ["prepared"]);
}

#[test]
fn a_sample_limit_takes_the_head_or_a_seeded_subset() {
    let take = |shuffle, seed| {
        let rows = memory((0..100).map(|i| json!({"prompt": i.to_string()})));
        let settings = DataSettings { shuffle, seed, ..raw(9) };
        texts(
            &PromptSet::open(rows, &settings, Some(3), chatml(), Routing::default(), Scan::Head)
                .unwrap(),
        )
    };
    assert_eq!(take(false, Some(1)), ["0", "1", "2"]);
    assert_eq!(take(true, None), take(true, None));
    assert_ne!(take(true, Some(1)), take(true, Some(2)));
}

#[test]
fn rows_beyond_the_head_are_checked_when_read() {
    let open = |scan| {
        let rows = (0..10_001).map(|i| json!({"prompt": (i < 10_000).then_some("q")}));
        PromptSet::open(memory(rows), &raw(9), None, chatml(), Routing::default(), scan)
    };
    let set = open(Scan::Head).unwrap();
    assert_eq!((set.summary().rows, set.summary().checked), (10_001, 10_000));
    assert_mentions(set.get(&[3, 10_000]), "row 10001: column `prompt` is null");
    assert_mentions(open(Scan::All), "row 10001");
}

#[test]
fn the_first_bad_rows_are_shown_and_the_rest_counted() {
    let folder = tempfile::tempdir().unwrap();
    let path = write(&folder, "a.jsonl", "{\"prompt\": \"q\"}\n{broken\n{}\n".repeat(4));
    let source = open_files(&[path], &[]).unwrap();
    let message = message_of(PromptSet::open(
        source,
        &raw(9),
        None,
        chatml(),
        Routing::default(),
        Scan::Head,
    ));
    for expected in
        ["row 2: is not valid JSON", "row 3: column", "row 8:", "3 more bad rows among the 12"]
    {
        assert!(message.contains(expected), "{message}");
    }
    assert!(!message.contains("row 9"));
}
