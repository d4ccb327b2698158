//! The forms in which datasets, plug-ins and clients give an image or a video.

use ferl_base::{Error, Result};
use serde_json::{Map, Value};

use crate::uri::{data_uri, excerpt};
use crate::{Access, Content, Modality, Source};

/// The most bytes of one image, and of one video or all its frames.
pub const MAX_IMAGE_BYTES: u64 = 100_000_000;
pub const MAX_VIDEO_BYTES: u64 = 1_000_000_000;

/// The options of any item. With those of a video, they are qwen-vl-utils'.
const SIZES: &[&str] = &["min_pixels", "max_pixels", "resized_height", "resized_width"];
const FRAME_COUNTS: &[&str] = &["nframes", "min_frames", "max_frames", "total_pixels"];
const FRAME_RATES: &[&str] = &["fps", "sample_fps"];
/// See [`Source::resized_once`].
const RESIZE_ONCE: &str = "resize_once";
/// Keys that say nothing of the pixels. `detail` is OpenAI's, and vLLM passes over it too.
const LABELS: &[&str] = &["type", "detail", "uuid"];

impl Source {
    /// Reads the file or files that `value` holds or names. It may wait for a disk or a network.
    ///
    /// `value` is a path, a `file://`, http(s) or `data:` URI, a list of a video's frames, or a map
    /// with one of these and the item's options: an `Image` cell of Hugging Face, or a message's part
    /// in transformers' or OpenAI's form. An error's subject is the modality's name.
    pub fn read(value: &Value, modality: Modality, access: &Access) -> Result<Self> {
        let mut options = Map::new();
        let name = modality.name();
        let content = match (modality, unwrap(value, modality, &mut options)?) {
            (Modality::Image, Value::String(address)) => {
                Content::Image(access.bytes(address, MAX_IMAGE_BYTES, name)?)
            }
            (Modality::Video, Value::String(address)) => {
                Content::Video(access.bytes(address, MAX_VIDEO_BYTES, name)?)
            }
            (Modality::Video, Value::Array(frames)) if !frames.is_empty() => {
                Content::Frames(read_frames(frames, access)?)
            }
            (_, other) => return Err(unknown_form(modality, other)),
        };
        options.sort_keys();
        check_together(&options, name)?;
        Ok(Self { content, options })
    }

    /// What [`Self::read`] turns into this source again.
    pub fn to_json(&self) -> Value {
        let file = match &self.content {
            Content::Image(file) | Content::Video(file) => data_uri(file).into(),
            Content::Frames(files) => Value::from_iter(files.iter().map(|file| data_uri(file))),
        };
        let entries = [(self.modality().name().into(), file)].into_iter();
        Value::Object(entries.chain(self.options.clone()).collect())
    }

    /// For the images of tools, environments and clients, which only the processor resizes. A
    /// dataset's are first fitted to Qwen's default bounds, as is any item with options of its own.
    pub fn resized_once(mut self) -> Self {
        if self.modality() == Modality::Image && self.options.is_empty() {
            self.options.insert(RESIZE_ONCE.into(), true.into());
        }
        self
    }
}

/// The refusal of audio, for whoever finds some.
pub fn no_audio(subject: impl std::fmt::Display) -> Error {
    Error::new(subject, "ferl does not read audio", "remove it, or give a transcript as text")
}

/// The keys under which a map holds its file, the first that is set counting.
fn file_keys(modality: Modality) -> [&'static str; 5] {
    match modality {
        Modality::Image => ["bytes", "image", "image_url", "url", "path"],
        Modality::Video => ["bytes", "video", "video_url", "url", "path"],
    }
}

/// What lies inside the maps of `value`, whose options it gathers. Parquet gives every row the keys
/// of all rows, so null is the same as absent.
fn unwrap<'a>(
    mut value: &'a Value,
    modality: Modality,
    options: &mut Map<String, Value>,
) -> Result<&'a Value> {
    let files = file_keys(modality);
    while let Value::Object(map) = value {
        for (key, value) in map.iter().filter(|(_, value)| !value.is_null()) {
            if !files.contains(&key.as_str()) && !LABELS.contains(&key.as_str()) {
                options.entry(key).or_insert(option(key, value, modality)?);
            }
        }
        let file = files.iter().find_map(|key| map.get(*key).filter(|file| !file.is_null()));
        value = file.ok_or_else(|| unknown_form(modality, value))?;
    }
    Ok(value)
}

/// An option in one spelling, since pandas turns whole numbers into floats and the digest must not
/// tell them apart.
fn option(key: &str, value: &Value, modality: Modality) -> Result<Value> {
    let name = modality.name();
    let known = match modality {
        Modality::Image => SIZES.to_vec(),
        Modality::Video => [SIZES, FRAME_COUNTS, FRAME_RATES].concat(),
    };
    if key == RESIZE_ONCE && *value == true {
        return Ok(true.into());
    }
    if key.contains("audio") {
        return Err(no_audio(name));
    }
    if !known.contains(&key) {
        let remedy = format!("remove it; the options are {}", known.join(", "));
        return Err(Error::new(name, format!("has the unknown key {}", excerpt(key)), remedy));
    }
    let number = value.as_f64().filter(|&number| number > 0.0 && number <= f64::from(u32::MAX));
    let (read, wanted) = match FRAME_RATES.contains(&key) {
        true => (number.map(Value::from), "a number"),
        false => (number.filter(|n| n.fract() == 0.0).map(|n| (n as u32).into()), "a whole number"),
    };
    let cause = || format!("its {key} is {}", excerpt(&value.to_string()));
    read.ok_or_else(|| Error::new(name, cause(), format!("give {wanted} above 0")))
}

fn check_together(options: &Map<String, Value>, name: &str) -> Result<()> {
    let number = |key: &str| options.get(key).and_then(Value::as_f64);
    if number("resized_height").is_some() != number("resized_width").is_some() {
        let cause = "has only one of resized_height and resized_width";
        return Err(Error::new(name, cause, "give both"));
    }
    if number("nframes").and(number("fps")).is_some() {
        return Err(Error::new(name, "has both nframes and fps", "give one of them"));
    }
    for (low, high) in [("min_pixels", "max_pixels"), ("min_frames", "max_frames")] {
        if number(low).zip(number(high)).is_some_and(|(low, high)| low > high) {
            return Err(Error::new(name, format!("its {low} is above its {high}"), "lower it"));
        }
    }
    Ok(())
}

fn read_frames(frames: &[Value], access: &Access) -> Result<Vec<Vec<u8>>> {
    let mut total = 0;
    let read = |(index, frame): (usize, &Value)| {
        let failed = |cause: &str, remedy: &str| {
            Error::new(Modality::Video.name(), format!("frame {index}: {cause}"), remedy)
        };
        let source = Source::read(frame, Modality::Image, access)
            .map_err(|error| failed(&error.problems()[0].cause, &error.problems()[0].remedy))?;
        let (Content::Image(file), true) = (source.content, source.options.is_empty()) else {
            return Err(failed("has options of its own", "give them to the whole video"));
        };
        total += file.len() as u64;
        if total > MAX_VIDEO_BYTES {
            let limit = ferl_base::Bytes(MAX_VIDEO_BYTES);
            return Err(failed(&format!("the frames are over {limit} in all"), "give fewer"));
        }
        Ok(file)
    };
    frames.iter().enumerate().map(read).collect()
}

fn unknown_form(modality: Modality, value: &Value) -> Error {
    let cause = match value {
        Value::Object(_) => format!("has none of the keys {}", file_keys(modality).join(", ")),
        Value::Null => "is null".into(),
        Value::Array(items) if items.is_empty() => "is an empty list".into(),
        Value::Array(_) => "is a list".into(),
        other => format!("is {other}"),
    };
    let remedy = match modality {
        Modality::Image => "give a path, a URL, a data: URI, or a map with bytes, image or path",
        Modality::Video => "give a path, a URL, a data: URI, a list of frames, or a map with video",
    };
    Error::new(modality.name(), cause, remedy)
}
