use std::sync::atomic::{AtomicUsize, Ordering};

use ferl_config::{DataSettings, SftDataSettings, Truncation};
use ferl_media::{data_uri, is_visual};
use serde_json::json;

use super::*;
use crate::message::message;
use crate::testing::*;
use crate::{
    Dataset, ExampleSet, Prompt, PromptSet, Routing, RowSource, Scan, TOOL_AGENT, open_files,
};

const TRUNCATIONS: [Truncation; 4] =
    [Truncation::Error, Truncation::Left, Truncation::Middle, Truncation::Right];

/// A model for which each byte of an image's file is one token.
struct Model {
    tokenizer: Arc<Tokenizer>,
    decoded: Arc<AtomicUsize>,
}

impl Model {
    fn new() -> Self {
        let (tokenizer, decoded) = vision_tokenizer(None, json!({}));
        Self { tokenizer, decoded }
    }

    fn open(&self, rows: Box<dyn RowSource>, data: &DataSettings, scan: Scan) -> Result<PromptSet> {
        let routing = Routing { limit_images: Some(3), ..Routing::default() };
        PromptSet::open(rows, data, None, self.tokenizer.clone(), routing, scan)
    }

    fn prompt(&self, row: Value) -> Result<Prompt> {
        Ok(self.open(memory([row]), &DataSettings::default(), Scan::Head)?.get(&[0])?.remove(0))
    }

    /// The text of `ids`, with each image as its file in brackets.
    fn show(&self, ids: &[u32]) -> String {
        let show = |run: &[u32]| match self.tokenizer.media().unwrap().owner(run[0]) {
            Some(lease) => {
                assert_eq!(run, Vec::from_iter(lease.ids.clone()));
                format!("[{}]", String::from_utf8_lossy(&lease.tensors))
            }
            None => self.tokenizer.decode(run, true).unwrap(),
        };
        ids.chunk_by(|&a, &b| is_visual(a) == is_visual(b)).map(show).collect()
    }

    fn question(&self, prompt: &Prompt) -> String {
        self.show(&prompt.ids).replace("user\n", "").replace("\nassistant\n", "")
    }
}

fn file(content: &str) -> String {
    data_uri(content.as_bytes())
}

fn asks(parts: Value) -> Value {
    json!([{"role": "user", "content": parts}])
}

#[test]
fn every_form_of_a_row_shows_the_same_images_and_paths_start_at_its_file() {
    let folder = tempfile::tempdir().unwrap();
    let cat = write(&folder, "cat.png", "cat");
    write(&folder, "[1].png", "ox");
    let (marked, or) = ("<image> or <image>", text_part(" or "));
    let rows = [
        json!({"prompt": marked, "images": ["cat.png", "[1].png"], "videos": [], "audios": null}),
        json!({"prompt": marked, "images": [cat, file("ox")]}),
        json!({"prompt": marked, "Images": [format!("file://{}", cat.display()), {"image": "[1].png"}]}),
        json!({"prompt": marked, "images": [{"bytes": file("cat"), "path": "gone"}, {"bytes": null, "path": "[1].png"}]}),
        json!({"prompt": marked, "images": r#"["cat.png", {"image": "[1].png"}]"#}),
        json!({"prompt": marked, "multi_modal_data": {"image": ["cat.png", "[1].png"]}}),
        json!({"prompt": asks(json!([{"type": "image", "image": "cat.png"}, or, {"type": "image_url", "image_url": {"url": file("ox")}}]))}),
        json!({"prompt": asks(json!([{"type": "image", "text": null}, or, {"type": "image", "index": 1}])), "images": ["cat.png", "[1].png"]}),
        json!({"prompt": asks(json!([{"type": "image", "image": "cat.png"}, or, {"type": "image"}])), "images": "[1].png"}),
    ];
    let csv = "prompt,images\n<image> or <image>,\"[\"\"cat.png\"\", \"\"[1].png\"\"]\"\n";
    let files = [
        write(&folder, "a.jsonl", rows.each_ref().map(Value::to_string).join("\n")),
        write(&folder, "a.json", json!([rows[0]]).to_string()),
        write(&folder, "a.csv", csv),
    ];
    let model = Model::new();
    let set = model.open(open_files(&files, &[]).unwrap(), &DataSettings::default(), Scan::All);
    let set = set.unwrap();
    assert_eq!(model.decoded.load(Ordering::Relaxed), 0);
    assert_eq!(set.summary().media.describe(), "; 22 images of 2 tokens on average");
    for prompt in set.get(&Vec::from_iter(0..11)).unwrap() {
        assert_eq!(model.question(&prompt), "[cat] or [ox]", "{}", prompt.location);
        assert_eq!(prompt.ids.len(), set.summary().lengths.longest);
    }
    assert_eq!(model.decoded.load(Ordering::Relaxed), 2);
}

#[test]
fn a_row_whose_images_cannot_be_shown_is_refused_with_its_place() {
    let (model, cat) = (Model::new(), file("cat"));
    let slot = |index: usize| json!({"type": "image", "index": index});
    for (row, expected) in [
        (json!({"prompt": "<image>", "images": ["gone.png"]}), "unusable image 1: cannot read"),
        (json!({"prompt": "<image><image>", "images": [cat, 7]}), "unusable image 2: is 7"),
        (json!({"prompt": "<image>", "images": [cat, cat]}), "`prompt` does not match `images`"),
        (json!({"prompt": "<image><image>", "images": [cat]}), "`prompt` does not match"),
        (json!({"prompt": "<image>", "images": []}), "`<image>` for 0 images"),
        (json!({"prompt": "<image>", "images": null}), "`<image>` for 0 images"),
        (json!({"prompt": "<image>", "Images": " "}), "`<image>` for 0 images"),
        (json!({"prompt": "<video>", "videos": []}), "`<video>` for 0 videos"),
        (json!({"prompt": "Why?", "images": [cat]}), "`prompt` does not match"),
        (json!({"prompt": "<image>", "images": "['a.png']"}), "json.dumps rather than str"),
        (json!({"prompt": "<image>", "image": "a.png"}), "set data.image_key=image"),
        (json!({"prompt": "<image>", "scan": {"bytes": cat}}), "set data.image_key=scan"),
        (json!({"prompt": asks(json!([slot(0)]))}), "with no file, and the row has no images"),
        (
            json!({"prompt": asks(json!([slot(1), slot(0)])), "images": [cat, file("ox")]}),
            "out of order",
        ),
        (json!({"prompt": "<video>", "videos": [[cat]]}), "the model reads no videos"),
        (json!({"prompt": "<audio>", "audios": ["a.wav"]}), "ferl does not read audio"),
        (json!({"prompt": asks(json!([{"type": "input_audio"}]))}), "ferl does not read audio"),
        (
            json!({"prompt": "<image>".repeat(4), "images": [cat, cat, cat, cat]}),
            "limit_images is 3",
        ),
    ] {
        let message = message_of(model.prompt(row));
        assert!(message.starts_with("rows, row 1: ") && message.contains(expected), "{message}");
    }
}

#[test]
fn markers_and_placeholders_that_take_no_image_are_text() {
    let (model, cat) = (Model::new(), file("cat"));
    let parts = json!([text_part("<image><|image_pad|>"), {"type": "image", "image": cat}]);
    let prompt = model.prompt(json!({"prompt": asks(parts)})).unwrap();
    assert_eq!(model.question(&prompt), "<image><|image_pad|>[cat]");

    let rows = memory([json!({"prompt": "Is <image> valid SVG? <|image_pad|>"})]);
    let set = model.open(rows, &DataSettings::default(), Scan::Head).unwrap();
    let prompt = set.get(&[0]).unwrap().remove(0);
    assert!(model.question(&prompt).starts_with("Is <image> valid SVG?"));
    assert!(!prompt.ids.iter().any(|&id| is_visual(id)));
    assert!(set.summary().media.warning().unwrap().starts_with("rows, row 1 mentions <image>"));
}

#[test]
fn an_image_that_seems_to_be_missed_is_warned_of() {
    let (model, cat) = (Model::new(), file("cat"));
    let warning = |rows: &[&Value]| {
        let rows = memory(rows.iter().copied().cloned());
        model.open(rows, &DataSettings::default(), Scan::Head).unwrap().summary().media.warning()
    };
    let shown = json!({"prompt": "<image>", "images": [cat]});
    let unread = json!({"prompt": "Why?", "image": {"bytes": cat}});
    assert!(warning(&[&unread]).unwrap().contains("set data.image_key=image"));
    assert!(warning(&[&shown, &json!({"prompt": "<image>"})]).unwrap().contains("row 2 mentions"));
    assert_eq!(warning(&[&shown, &unread]), None);
    assert_eq!(
        warning(&[&json!({"prompt": "Why?", "images": [], "extra_info": {"a": cat}})]),
        None
    );
}

#[test]
fn a_prompt_with_an_image_is_dropped_or_refused_but_never_cut() {
    let model = Model::new();
    let rows = ["cat", "cats"].map(|it| json!({"prompt": "<image>?", "images": [file(it)]}));
    let max_prompt_length = model.prompt(rows[0].clone()).unwrap().ids.len();
    for truncation in TRUNCATIONS {
        let mut data = DataSettings { max_prompt_length, truncation, ..DataSettings::default() };
        let refused = model.open(memory(rows.clone()), &data, Scan::Head);
        let length = max_prompt_length + 1;
        assert_mentions(refused, &format!("row 2: column `prompt` has {length} tokens, 4 of them"));
        data.filter_overlong_prompts = true;
        let set = model.open(memory(rows.clone()), &data, Scan::Head).unwrap();
        assert_eq!((set.len(), set.summary().dropped), (1, 1));
    }
    assert_eq!(model.decoded.load(Ordering::Relaxed), 1);
}

#[test]
fn only_a_dry_run_decodes_at_start_up_and_an_agents_row_has_no_files() {
    let model = Model::new();
    let row = json!({"prompt": "<image>", "images": [file("cat")], "agent_name": TOOL_AGENT});
    let set = model.open(memory([row]), &DataSettings::default(), Scan::Decoded).unwrap();
    assert_eq!(model.decoded.load(Ordering::Relaxed), 1);
    let prompt = set.get(&[0]).unwrap().remove(0);
    assert_eq!(prompt.row["raw_prompt"], asks(json!([prompt.media[0].part()])));
    assert!(!Value::from(prompt.row).to_string().contains("base64"));
}

#[test]
fn sft_learns_no_image_and_cuts_only_the_text_after_the_last() {
    let model = Model::new();
    let turns =
        [("user", "<image>?"), ("assistant", "One"), ("user", "<image>"), ("assistant", "Two")];
    let messages = turns.map(|(role, text)| message(role, text));
    let row = json!({"messages": messages, "images": [file("cat"), file("ox")]});
    let read = |max_length, truncation| {
        let data = SftDataSettings { max_length, truncation, ..SftDataSettings::default() };
        let set = ExampleSet::open(
            memory([row.clone()]),
            &data,
            None,
            model.tokenizer.clone(),
            Scan::All,
        );
        set?.get(&[0]).map(|mut examples| examples.remove(0))
    };
    let whole = read(999, Truncation::Error).unwrap();
    assert_eq!(
        model.show(&whole.ids),
        "user\n[cat]?\nassistant\nOne\nuser\n[ox]\nassistant\nTwo\n"
    );
    let targets = whole.ids.iter().zip(&whole.mask).filter(|it| *it.1).map(|it| *it.0);
    let targets = model.tokenizer.decode(&Vec::from_iter(targets), false).unwrap();
    assert_eq!(targets, "One<|im_end|>Two<|im_end|>");

    let last = whole.ids.iter().rposition(|&id| is_visual(id)).unwrap();
    for truncation in TRUNCATIONS {
        assert_mentions(read(last, truncation), "none is ever cut");
        match read(last + 1, truncation) {
            Ok(cut) => assert!(truncation == Truncation::Right && cut.ids == whole.ids[..=last]),
            Err(error) => assert!(error.to_string().contains("set data.truncation=right")),
        }
    }
    assert!(read(last + 1, Truncation::Right).is_ok());
}
