//! Groups that go through a folder into another process's store of images.

use ferl_data::Prompt;
use ferl_media::testing::StandIn;
use ferl_media::{FIRST_VISUAL, Lease, MediaStore, Source, is_visual};
use ferl_plugins::{Failure, FailureKind};
use ferl_protocol::TokenData;
use ferl_reward::Reward;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::*;
use crate::episode::testing::byte_tokenizer;
use crate::{Counter, EpisodeStats, Sample, Trajectory};

const PLACEHOLDER: u32 = b'#' as u32;
const SECRET: &str = "https://me:hunter2hunter2@grader.example/score";

/// A process whose store has already given `used` visual ids to other images.
struct Process(Tokenizer);

impl Process {
    fn new(used: usize) -> Self {
        let mut tokenizer = byte_tokenizer("{{ messages }}");
        let processor = StandIn { placeholder: ("#", PLACEHOLDER), ..StandIn::default() };
        tokenizer.set_media(Ok(MediaStore::new(Box::new(processor))));
        let process = Self(tokenizer);
        process.image(&"x".repeat(used));
        process
    }

    /// It has a token for each byte of `file`.
    fn image(&self, file: &str) -> Lease {
        self.0.media().unwrap().add(&Source::image(file.into()).resized_once()).unwrap()
    }

    fn input(&self, index: u64, picture: &str) -> IndexedPrompt {
        let image = self.image(picture);
        let ids = Vec::from_iter([65].into_iter().chain(image.ids.clone()).chain([66]));
        IndexedPrompt {
            index,
            epoch: 0,
            prompt: Prompt { ids, media: vec![image], ..Prompt::default() },
        }
    }

    /// Each response samples a placeholder, is shown a tool's image twice, and then branches off.
    fn group(&self, index: u64) -> EpisodeGroup {
        let (input, shown) = (self.input(index, "cat"), self.image("tool"));
        let sample = |seed: u32| {
            let turn = |log_probs: &[f32], version| TokenData {
                weight_versions: vec![version; log_probs.len()],
                ..TokenData::sampled(log_probs)
            };
            let (first, mut trajectory) = (&input.prompt.ids[..], Trajectory::default());
            let image = Vec::from_iter(shown.ids.clone());
            let second = [first, &[PLACEHOLDER, seed], &image, &image].concat();
            trajectory.add(0, &first.into(), &[PLACEHOLDER, seed], &turn(&[-1e-42, -0.0], 3));
            trajectory.add(1, &second.into(), &[70], &turn(&[-0.1 * seed as f32], u64::MAX));
            trajectory.add(2, &[&image[..], &[71]].concat().into(), &[72], &turn(&[f32::NAN], 0));
            trajectory.lease(vec![input.prompt.media[0].clone(), shown.clone()]);
            trajectory.entropies = vec![7.038531e-26, f32::MAX, f32::NAN, 0.1];
            trajectory.is_cut_off = seed == 68;
            let mut stats = EpisodeStats::default();
            (Counter::ALL.iter().zip(0..)).for_each(|(&(counter, _), n)| stats.add(counter, n));
            (stats.replies, stats.reported_turns, stats.has_tools) = (3, Some(7), true);
            stats.turn_rewards = vec![(1, 0.1 + 0.2), (3, -5e-324)];
            stats.tool_failure = Some(("zoom".into(), Failure::new(FailureKind::Timeout, "slow")));
            let fields = json!({"pred": "é\n", "acc": true, "parts": [1, 1.0, null]});
            let fields = fields.as_object().unwrap().clone();
            let outcome = Ok(Reward { value: 1.0 / f64::from(seed), fields });
            let text = self.0.decode(&trajectory.conversation().1, true).unwrap();
            Sample { trajectory, stats, text, outcome, penalty: None }
        };
        let (samples, greedy) = (vec![sample(67), sample(68)], Some(sample(69)));
        EpisodeGroup { input, samples, greedy }
    }

    fn write(&self, groups: &[EpisodeGroup]) -> TempDir {
        let folder = tempfile::tempdir().unwrap();
        StoredGroups::write(&folder.path().join("groups"), groups, &self.0).unwrap();
        folder
    }

    /// All that a group holds. `Debug` prints every bit of a float.
    fn show(group: &EpisodeGroup) -> Vec<String> {
        let show = |Sample { trajectory: it, stats, text, outcome, penalty }: &Sample| {
            let paths = Vec::from_iter(it.paths.iter().map(|p| (&p.prompt, &p.response, &p.data)));
            let rest = (it.first_prompt(), &it.media, &it.entropies, it.length, it.is_cut_off);
            format!("{paths:?} {rest:?} {stats:?} {text:?} {outcome:?} {penalty:?}")
        };
        group.responses().map(show).collect()
    }
}

fn read(folder: &TempDir) -> Result<StoredGroups> {
    StoredGroups::read(&folder.path().join("groups"))
}

fn file(folder: &TempDir, name: &str) -> std::path::PathBuf {
    folder.path().join("groups").join(name)
}

fn lines(folder: &TempDir, name: &str) -> Vec<Value> {
    read_lines(&file(folder, name)).unwrap()
}

/// Why the group of draw 5 is not restored in a new process.
fn refusal(folder: &TempDir, input: impl Fn(&Process) -> IndexedPrompt) -> Option<String> {
    let process = Process::new(9);
    let restored = read(folder).unwrap().restore(&input(&process), &process.0);
    restored.map(|group| group.expect("a stored draw")).err().map(|error| error.to_string())
}

#[test]
fn a_group_comes_back_bit_for_bit_with_the_visual_ids_of_the_new_process() {
    let (old, new) = (Process::new(1), Process::new(50));
    let folder = old.write(&[old.group(5), old.group(9)]);
    let text = fs::read_to_string(file(&folder, GROUPS)).unwrap();
    let mut numbers = text.split([',', '[', ']']).flat_map(str::parse);
    assert!(!numbers.any(is_visual));
    assert_eq!(lines(&folder, GROUPS)[0]["prompts"].as_array().unwrap().len(), 2);
    assert_eq!(lines(&folder, MEDIA).len(), 1, "only the tool's image, and that once");

    let mut stored = read(&folder).unwrap();
    assert!(stored.restore(&new.input(6, "cat"), &new.0).unwrap().is_none());
    for draw in [9, 5] {
        let group = stored.restore(&new.input(draw, "cat"), &new.0).unwrap().unwrap();
        assert!(group.input.prompt.ids[1] >= FIRST_VISUAL + 50 && group.greedy.is_some());
        assert_eq!(Process::show(&group), Process::show(&new.group(draw)));
    }
    assert!(stored.is_empty());
}

/// A released ferl wrote these files. Never write them again.
#[test]
fn a_group_of_format_2_is_still_restored() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/stored/format_2/episodes");
    let new = Process::new(50);
    let group = StoredGroups::read(&folder).unwrap().restore(&new.input(5, "cat"), &new.0);
    assert_eq!(Process::show(&group.unwrap().unwrap()), Process::show(&new.group(5)));
}

#[test]
fn no_group_is_restored_for_another_picture_or_row() {
    let old = Process::new(1);
    let folder = old.write(&[old.group(5)]);
    assert_eq!(refusal(&folder, |new| new.input(5, "cat")), None);
    assert!(refusal(&folder, |new| new.input(5, "dog")).unwrap().contains("has changed"));
    let other_answer = |new: &Process| {
        let mut input = new.input(5, "cat");
        input.prompt.ground_truth = json!(7);
        input
    };
    assert!(refusal(&folder, other_answer).unwrap().contains("has changed"));
}

#[test]
fn no_failure_and_no_secret_is_stored() {
    let process = Process::new(1);
    let [mut failed, mut told, mut graded] = [1, 2, 3].map(|draw| process.group(draw));
    failed.greedy.as_mut().unwrap().outcome = Err(Failure::new(FailureKind::Skipped, "None"));
    let prompt = Vec::from_iter(SECRET.bytes().map(u32::from));
    told.samples[1].trajectory.add(3, &prompt.into(), &[70], &TokenData::sampled(&[-1.0]));
    let sample = &mut graded.samples[0];
    sample.outcome.as_mut().unwrap().fields.insert("asked".into(), json!([SECRET]));
    sample.stats.tool_failure.as_mut().unwrap().1.detail = SECRET.into();

    let groups = [failed, told, graded];
    assert_eq!(process.write(&groups[..2]).path().read_dir().unwrap().count(), 0);
    let [line] = &lines(&process.write(&groups), GROUPS)[..] else { panic!("one group") };
    assert!(line["draw"] == 3 && !line.to_string().contains("hunter2"));
}

#[test]
fn a_damaged_line_is_an_error_or_is_sampled_again() {
    let old = Process::new(1);
    let folder = old.write(&[old.group(5)]);
    let elsewhere = folder.path().join("tool");
    fs::write(&elsewhere, "tool").unwrap();
    for (name, pointer, value, cause) in [
        (GROUPS, "/prompts/0/shown/0/length", json!(u64::MAX), "do not fit"),
        (GROUPS, "/prompts/0/shown/0/offset", json!(1), "do not fit"),
        (GROUPS, "/prompts/0/shown/0/item", json!(2), "do not fit"),
        (GROUPS, "/prompts/0/ids/0", json!(FIRST_VISUAL), "do not fit"),
        (GROUPS, "/items/1/tokens", json!(5), "not what the model saw"),
        (GROUPS, "/greedy/first_prompt", json!(2), "lacks one"),
        (GROUPS, "/samples/0/sequences/0/mask", json!([1]), "differ in length"),
        (MEDIA, "/source/image", json!(ferl_media::data_uri(b"fool")), "not what the model saw"),
        (MEDIA, "/source/image", json!(elsewhere), "may open"),
    ] {
        let whole = lines(&folder, name).remove(0);
        let mut damaged = whole.clone();
        *damaged.pointer_mut(pointer).unwrap() = value;
        fs::write(file(&folder, name), damaged.to_string()).unwrap();
        let found = refusal(&folder, |new| new.input(5, "cat")).expect(pointer);
        assert!(found.contains(cause), "{pointer}: {found}");
        fs::write(file(&folder, name), whole.to_string()).unwrap();
    }
    let text = fs::read(file(&folder, GROUPS)).unwrap();
    for length in (1..text.len()).step_by(97) {
        fs::write(file(&folder, GROUPS), &text[..length]).unwrap();
        let error = read(&folder).err().unwrap().to_string();
        assert!(error.contains("groups.jsonl: the checkpoint is damaged"), "{error}");
    }
}
