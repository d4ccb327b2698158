use ferl_media::{Lease, Source, is_visual};
use proptest::prelude::*;
use serde_json::{Value, json};

use super::*;
use crate::Endings;
use crate::message::{message, text_part};
use crate::testing::*;

const PAD: &str = "<|image_pad|>";

fn image(tokenizer: &Tokenizer, file: &str) -> Lease {
    tokenizer.media().unwrap().add(&Source::image(file.into())).unwrap()
}

fn shows(role: &str, parts: &[Value]) -> Value {
    json!({"role": role, "content": parts})
}

fn prompt(tokenizer: &Tokenizer, messages: &[Value], speakers: Speakers) -> Result<Vec<u32>> {
    tokenizer.encode_rendered(&tokenizer.render_prompt(Conversation::new(
        messages,
        &[],
        speakers,
    ))?)
}

fn visual(ids: &[u32]) -> Vec<u32> {
    ids.iter().copied().filter(|&id| is_visual(id)).collect()
}

#[test]
fn each_placeholder_is_expanded_and_takes_its_own_items_ids() {
    let (tokenizer, _) = vision_tokenizer(None, json!({}));
    let (cat, ox) = (image(&tokenizer, "cat"), image(&tokenizer, "ox"));
    let messages = [
        shows("system", &[ox.part()]),
        shows("user", &[cat.part(), cat.part(), text_part(" or?")]),
        message("assistant", "Hm"),
        shows("tool", &[text_part("é"), ox.part()]),
    ];
    let ids = prompt(&tokenizer, &messages, Speakers::Client).unwrap();
    let expected = [&ox, &cat, &cat, &ox].into_iter().flat_map(|lease| lease.ids.clone());
    assert_eq!(visual(&ids), Vec::from_iter(expected));

    let item = |tokens| format!("<|vision_start|>{}<|vision_end|>", PAD.repeat(tokens));
    let text = |cat, ox| {
        let (cat, ox) = (item(cat), item(ox));
        format!(
            "<|im_start|>system\n{ox}<|im_end|>\n<|im_start|>user\n{cat}{cat} or?<|im_end|>\n\
             <|im_start|>assistant\nHm<|im_end|>\n<|im_start|>tool\né{ox}<|im_end|>\n\
             <|im_start|>assistant\n"
        )
    };
    assert_eq!(tokenizer.plain_ids(&ids).unwrap(), tokenizer.encode(&text(3, 2)).unwrap());
    assert_eq!(tokenizer.decode(&ids, false).unwrap(), text(3, 2));
    assert_eq!(tokenizer.render(&messages, &[], true).unwrap(), text(1, 1));
}

#[test]
fn turn_suffixes_add_up_to_the_whole_conversation_also_where_images_are_numbered() {
    for add_vision_id in [false, true] {
        let (tokenizer, _) = vision_tokenizer(None, json!({"add_vision_id": add_vision_id}));
        assert_eq!(tokenizer.numbers_items(), add_vision_id);
        let images = ["a", "bb", "ccc", "a", "dd", "e"].map(|file| image(&tokenizer, file));
        let mut messages = vec![shows("user", &[images[0].part()])];
        let mut ids = prompt(&tokenizer, &messages, Speakers::Client).unwrap();
        for (lease, role) in images[1..].iter().zip(["user", "tool"].into_iter().cycle()) {
            messages.extend([message("assistant", "go"), shows(role, &[lease.part()])]);
            let conversation = Conversation::new(&messages, &[], Speakers::Client);
            let reply = messages.len() - 2;
            let suffix = tokenizer.turn_suffix(conversation, reply, Endings::default()).unwrap();
            assert!(!suffix.rewrites);
            ids.extend([tokenizer.encode("go").unwrap(), suffix.ids.unwrap()].concat());
        }
        assert_eq!(ids, prompt(&tokenizer, &messages, Speakers::Client).unwrap());
    }
}

#[test]
fn a_template_that_loses_or_repeats_an_image_is_refused() {
    let each = |body: &str| format!("{{% for message in messages %}}{body}{{% endfor %}}");
    for (template, expected) in [
        (each("{{ message.role }}"), "writes 0 placeholders for 1 image\n"),
        (each("<|image_pad|><|image_pad|>"), "writes 2 placeholders for 1 image"),
        (each("{{ message.content }}"), "prints a list of parts as code"),
    ] {
        let (tokenizer, _) = vision_tokenizer(Some(&template), json!({}));
        let cat = image(&tokenizer, "cat");
        let messages = [shows("user", &[cat.part(), text_part(PAD)])];
        let speakers = Speakers::Episode { from_dataset: 1 };
        assert_mentions(prompt(&tokenizer, &messages, speakers), expected);
    }
}

#[test]
fn text_that_a_template_drops_beside_an_image_is_found() {
    let template =
        "{% for part in messages[0].content if part.type == 'image' %}<|image_pad|>{% endfor %}";
    for (template, is_left_out) in [(Some(template), true), (None, false)] {
        let (tokenizer, _) = vision_tokenizer(template, json!({}));
        let cat = image(&tokenizer, "cat");
        let left_out = |parts: &[Value]| {
            tokenizer.left_out(Conversation::new(&[shows("user", parts)], &[], Speakers::Client))
        };
        assert_eq!(left_out(&[cat.part(), text_part("What?")]).is_some(), is_left_out);
        assert_eq!(left_out(&[cat.part()]), None);
    }
}

#[test]
fn parts_that_no_item_would_fill_are_refused() {
    let (vision, _) = vision_tokenizer(None, json!({}));
    let cat = image(&vision, "cat");
    for (role, part, expected) in [
        ("user", json!({"type": "image"}), "of type `image` that ferl has not read"),
        ("user", json!({"type": "input_audio"}), "does not read audio"),
        ("user", json!({"type": "video", "video": cat.digest.to_string()}), "reads no videos"),
        ("assistant", cat.part(), "message 1 is the assistant's, and holds 1 image"),
    ] {
        assert_mentions(prompt(&vision, &[shows(role, &[part])], Speakers::Client), expected);
    }
    let text_only = tokenizer("chatml.jinja", json!({}));
    let messages = [shows("user", &[cat.part()])];
    assert_mentions(prompt(&text_only, &messages, Speakers::Client), "reads only text");
}

#[test]
fn a_template_that_takes_only_parts_prints_plain_words() {
    let template = "{% for message in messages %}{{ message.role }}:\
        {% for part in message.content %}{{ part['text'] }}{% endfor %};{% endfor %}";
    let (tokenizer, _) = vision_tokenizer(Some(template), json!({}));
    let messages = ["system", "user", "assistant", "tool", "other"].map(|role| message(role, "Hi"));
    assert_eq!(
        tokenizer.render(&messages, &[], false).unwrap(),
        "system:Hi;user:Hi;assistant:Hi;tool:Hi;other:Hi;"
    );
}

#[test]
fn a_processors_template_comes_first_and_the_one_in_force_is_saved_for_it() {
    let folder = tokenizer_folder(json!({"chat_template": "{{ 'tokenizer' }}"}));
    write(&folder, "chat_template.json", r#"{"chat_template": "{{ 'processor' }}"}"#);
    write(&folder, "preprocessor_config.json", "{}");
    let load = |template| Tokenizer::load(folder.path(), template, &Map::new()).unwrap();
    assert_eq!(load(None).render(&[], &[], false).unwrap(), "processor");

    write(&folder, "processor_config.json", r#"{"chat_template": "{{ 'config' }}", "kept": 1}"#);
    assert_eq!(load(None).render(&[], &[], false).unwrap(), "config");

    let saved = tempfile::tempdir().unwrap();
    load(Some("{{ 'own' }}")).save(saved.path()).unwrap();
    let source = std::fs::read_to_string(saved.path().join("chat_template.jinja")).unwrap();
    assert_eq!(source, "{{ 'own' }}");
    let reloaded = Tokenizer::load(saved.path(), None, &Map::new()).unwrap();
    assert_eq!(reloaded.render(&[], &[], false).unwrap(), "own");
    let config = std::fs::read_to_string(saved.path().join("processor_config.json")).unwrap();
    assert!(config.contains("kept"));
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(48))]

    #[test]
    fn no_text_takes_an_image_or_spells_a_token_across_parts(
        texts in prop::collection::vec(prop::collection::vec(0..9usize, 0..6), 3),
        from_dataset in 0..2usize,
    ) {
        let (tokenizer, _) = vision_tokenizer(None, json!({}));
        let cat = image(&tokenizer, "cat");
        let digest = cat.digest.to_string();
        let pieces = [PAD, "<|image", "_pad|>", "\u{2BFF}", "\u{FFFC}", &digest, " ", "a", "<"];
        let texts = Vec::from_iter(
            texts.iter().map(|text| String::from_iter(text.iter().map(|&piece| pieces[piece])))
        );
        let parts = [text_part(&texts[0]), text_part(&texts[1]), cat.part(), text_part(&texts[2])];
        let speakers = Speakers::Episode { from_dataset };
        let ids = prompt(&tokenizer, &[shows("user", &parts)], speakers).unwrap();
        prop_assert_eq!(visual(&ids), Vec::from_iter(cat.ids.clone()));
        prop_assert!(!ids.contains(&cat.layout.placeholder));
        let item = format!("<|vision_start|>{}<|vision_end|>", PAD.repeat(3));
        let words = [&texts[0], &texts[1], &item, &texts[2]].map(String::as_str).concat();
        prop_assert!(tokenizer.decode(&ids, false).unwrap().contains(&words));
    }
}
