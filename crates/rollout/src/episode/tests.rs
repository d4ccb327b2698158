//! Long episodes: their ids against a render of the whole, and their cost.

use ferl_base::{Purpose, Result};
use ferl_data::Speakers;
use ferl_media::Source;
use ferl_media::testing::StandIn;
use ferl_protocol::{Drawn, Generate, Sampler, StreamingSampler};
use serde_json::{Value, json};

use super::testing::{END, byte_tokenizer, measure};
use super::*;

/// `HEADER` is what each test has the template write before a message.
const TEMPLATE: &str = "{% for message in messages %}HEADER{{ message.role }}: \
    {{ message.content }}<|end|>{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}";

fn history(header: &str) -> History {
    History::new(
        byte_tokenizer(&TEMPLATE.replace("HEADER", header)).into(),
        Speakers::Client,
        vec![END],
        false,
    )
}

fn message(role: &str, content: &str) -> Value {
    json!({"role": role, "content": content})
}

fn spoken(text: &str) -> Vec<u32> {
    text.bytes().map(u32::from).chain([END]).collect()
}

fn episode(queue: &RequestQueue) -> Episode<'_> {
    let params = SamplingParams {
        temperature: 1.0,
        top_k: None,
        top_p: 1.0,
        max_tokens: usize::MAX,
        stop_tokens: vec![END],
    };
    Episode::new(queue, None, params, Stream::new(0, Purpose::Sampling), 0)
}

/// Calls `see` with each turn's messages, prompt and response. A user speaks after turn 21.
fn converse(
    history: &mut History,
    turns: usize,
    mut see: impl FnMut(&[Value], Arc<[u32]>, &[u32]),
) {
    let mut messages = vec![message("system", "Play."), message("user", "Go.")];
    for turn in 0..turns {
        let chat = history.encode(&messages, &[]).unwrap();
        let text = format!("Move {turn:04}.");
        see(&messages, chat.ids.clone(), &spoken(&text));
        history.record_reply(chat, &spoken(&text), message("assistant", &text));
        let role = if turn == 21 { "user" } else { "tool" };
        messages.extend([message("assistant", &text), message(role, &format!("Room {turn:04}."))]);
    }
}

#[test]
fn each_prompt_is_the_render_of_the_whole_conversation() {
    for header in [
        "",
        "{% if message.role != 'assistant' %}[Round {{ loop.index }}]{% endif %}",
        "{% if message.role == 'user' %}[Message {{ loop.index }}]{% endif %}",
        "{% if message.role == 'tool' %}[After {{ messages[1].content }}]{% endif %}",
    ] {
        let tokenizer = byte_tokenizer(&TEMPLATE.replace("HEADER", header));
        let mut history = history(header);
        converse(&mut history, 40, |messages, prompt, _| {
            let whole = tokenizer.render(messages, &[], true).unwrap();
            assert_eq!(tokenizer.decode(&prompt, false).unwrap(), whole);
        });
        assert!(!history.is_rewritten());
    }
}

#[test]
fn a_prompt_continues_the_deepest_reply_that_it_repeats() {
    let mut history = history("");
    // These ids are no encoding of the replies, so they show which were inherited.
    let mut ask = |texts: &[&str], id: u32| {
        let roles = ["user", "assistant"].into_iter().cycle();
        let messages = Vec::from_iter(roles.zip(texts).map(|(role, text)| message(role, text)));
        let chat = history.encode(&messages, &[]).unwrap();
        let inherited = Vec::from_iter(chat.ids.iter().copied().filter(|&id| id > END));
        history.record_reply(chat, &[id, END], message("assistant", &id.to_string()));
        inherited
    };
    assert!(ask(&["a"], 301).is_empty());
    assert_eq!(ask(&["a", "301", "b"], 302), [301]);
    assert_eq!(ask(&["a", "301", "c"], 303), [301]);
    assert_eq!(ask(&["a", "301", "b", "302", "d"], 304), [301, 302]);
    assert_eq!(ask(&["a", "301", "c", "302", "d"], 305), [301]);
    assert!(ask(&["edited", "301", "b", "302", "d"], 306).is_empty());
}

#[test]
fn a_turns_random_stream_depends_on_its_prompt_alone() {
    let queue = RequestQueue::default();
    let long = episode(&queue);
    converse(&mut history(""), 4, |_, prompt, response| {
        let turn = long.begin(prompt.clone(), long.params.clone(), None);
        assert_eq!(turn.key, episode(&queue).begin(prompt, long.params.clone(), None).key);
        long.record(
            turn,
            response,
            &TokenData::sampled(&vec![0.0; response.len()]),
            &[],
            Some(Finish::StopToken),
        );
    });
}

/// Rendering, copying or encoding a message allocates, so allocations count that work.
#[test]
fn work_and_memory_are_linear_in_the_turns() {
    struct Idle;
    impl Sampler for Idle {
        fn generate(&mut self, _: Vec<Generate>) -> Result<()> {
            Ok(())
        }
        fn abort(&mut self, _: Vec<u64>) -> Result<()> {
            Ok(())
        }
        fn poll(&mut self) -> Result<Vec<Completion>> {
            unreachable!("the test records the responses")
        }
    }
    impl StreamingSampler for Idle {
        fn drawn(&mut self) -> Result<Drawn> {
            unreachable!("nothing listens")
        }
        fn abort_sample(&mut self, _: u64, _: usize) -> Result<()> {
            Ok(())
        }
    }

    let [short, long] = [50, 500].map(|turns| {
        let (queue, mut history) = (RequestQueue::default(), history(""));
        // The tokenizer examines its template once, at the first use.
        converse(&mut history, 2, |_, _, _| {});
        measure(|| {
            let episode = episode(&queue);
            converse(&mut history, turns, |_, prompt, response| {
                let turn = episode.begin(prompt, episode.params.clone(), None);
                queue.flush(&mut Idle).unwrap();
                let data = TokenData::sampled(&vec![0.0; response.len()]);
                episode.record(turn, response, &data, &[], Some(Finish::StopToken));
            });
            assert_eq!(episode.trajectory().paths.len(), 1);
            episode
        })
    });
    assert!(long.allocations < 11 * short.allocations, "{short:?}, then {long:?}");
    assert!(long.bytes < 13 * short.bytes, "{short:?}, then {long:?}");
}

#[test]
fn a_turns_random_stream_depends_on_its_image_and_not_on_the_images_ids() {
    let store = MediaStore::new(Box::new(StandIn::default()));
    let key_and_ids = |file: &str| {
        let (image, queue) =
            (store.add(&Source::image(file.into())).unwrap(), RequestQueue::default());
        let episode = Episode { store: Some(&store), ..episode(&queue) };
        let prompt = image.ids.clone().chain([1]).collect();
        let key = episode.begin(prompt, episode.params.clone(), None).key;
        (key, image.ids.clone())
    };
    let [cat, dog, cat_again] = ["cat", "dog", "cat"].map(key_and_ids);
    assert!(cat.0 == cat_again.0 && cat.1 != cat_again.1 && cat.0 != dog.0);
}
