//! The configs of a model's processor, and the options of `data.mm_processor_kwargs`.
//!
//! The options are written into the configs, which checkpoints then keep. So a saved model shows
//! its tower the same pictures wherever it is loaded.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use ferl_base::{Error, IoContext, Result};
use serde_json::{Map, Value, json};

pub const OPTIONS_KEY: &str = "data.mm_processor_kwargs";

const IMAGES: &str = "preprocessor_config.json";
const VIDEOS: &str = "video_preprocessor_config.json";
/// Newer checkpoints have the other two inside this one.
const WHOLE: &str = "processor_config.json";

/// Qwen's lower and upper bound on a picture's area. Each has a second name inside `size`.
const BOUNDS: [(&str, &str); 2] = [("min_pixels", "shortest_edge"), ("max_pixels", "longest_edge")];

type Config = Map<String, Value>;

/// The files that a folder has, by name.
#[derive(Debug, Clone, Default)]
pub struct ProcessorConfigs(BTreeMap<&'static str, Vec<u8>>);

impl ProcessorConfigs {
    pub fn read(folder: &Path) -> Result<Self> {
        let mut configs = Self::default();
        configs.complete_from(folder)?;
        Ok(configs)
    }

    /// Adds the files that only `folder` has.
    pub fn complete_from(&mut self, folder: &Path) -> Result<()> {
        for name in [IMAGES, VIDEOS, WHOLE] {
            let path = folder.join(name);
            if !self.0.contains_key(name) && path.exists() {
                self.0.insert(name, fs::read(&path).at(&path, "read the processor's config")?);
            }
        }
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn files(&self) -> impl Iterator<Item = (&'static str, &Vec<u8>)> {
        self.0.iter().map(|(name, bytes)| (*name, bytes))
    }

    /// Sets options of the image processor, none of which is null. Whether it has such options is
    /// known only once it is loaded.
    pub fn apply(&mut self, options: &Config) -> Result<()> {
        let bounds = given_bounds(options)?;
        let for_images = |config: &mut Config| {
            if options.contains_key("size") {
                config.retain(|name, _| BOUNDS.iter().all(|bound| bound.0 != name));
            }
            config.extend(options.clone());
            set_bounds(config, bounds);
        };
        // Qwen2-VL's bounds are those of each frame. Later models bound a whole video.
        let for_videos = |config: &mut Config| {
            if config.get("video_processor_type") == Some(&json!("Qwen2VLVideoProcessor")) {
                set_bounds(config, bounds);
            }
        };
        for (&name, bytes) in &mut self.0 {
            let mut config: Config = serde_json::from_slice(bytes).map_err(|error| {
                let remedy = "fix the model's file, or download it again";
                Error::new(name, format!("is not a JSON object: {error}"), remedy)
            })?;
            match name {
                IMAGES => for_images(&mut config),
                VIDEOS => for_videos(&mut config),
                _ => {
                    section(&mut config, "image_processor").map(for_images);
                    section(&mut config, "video_processor").map(for_videos);
                }
            }
            *bytes = format!("{:#}\n", Value::Object(config)).into_bytes();
        }
        Ok(())
    }
}

fn section<'a>(config: &'a mut Config, name: &str) -> Option<&'a mut Config> {
    config.get_mut(name)?.as_object_mut()
}

fn given_bounds(options: &Config) -> Result<[Option<u64>; 2]> {
    let [least, most] = BOUNDS.map(|(name, _)| {
        let whole = |value: &Value| {
            let number = value.as_f64().filter(|&number| number >= 1.0 && number.fract() == 0.0);
            number.map(|number| number as u64).ok_or_else(|| {
                let key = format!("{OPTIONS_KEY}.{name}");
                Error::new(key, format!("is {value}"), "give a whole number above 0")
            })
        };
        options.get(name).map(whole).transpose()
    });
    match [least?, most?] {
        [Some(least), Some(most)] if least > most => {
            Err(Error::new(OPTIONS_KEY, "min_pixels is above max_pixels", "lower it"))
        }
        bounds => Ok(bounds),
    }
}

/// Under both names. A bound of the config's own gives way to the given one that it would cross.
fn set_bounds(config: &mut Config, [least, most]: [Option<u64>; 2]) {
    let [own_least, own_most] = BOUNDS.map(|(name, edge)| {
        let in_size = || config.get("size")?.get(edge)?.as_u64();
        config.get(name).and_then(Value::as_u64).or_else(in_size)
    });
    let bounds = [
        least.or(most.filter(|&most| own_least.is_some_and(|own| own > most))),
        most.or(least.filter(|&least| own_most.is_some_and(|own| own < least))),
    ];
    for ((name, edge), pixels) in BOUNDS.into_iter().zip(bounds) {
        let Some(pixels) = pixels else { continue };
        config.insert(name.into(), pixels.into());
        if let Some(other) = section(config, "size").and_then(|size| size.get_mut(edge)) {
            *other = pixels.into();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn applied(name: &'static str, config: &Value, options: Value) -> Result<Value> {
        let mut configs = ProcessorConfigs([(name, config.to_string().into_bytes())].into());
        configs.apply(options.as_object().unwrap())?;
        Ok(serde_json::from_slice(&configs.0[name]).unwrap())
    }

    #[test]
    fn one_bound_alone_holds_under_both_names_and_moves_the_other_only_to_meet_it() {
        let size = |least: u32, most: u32| json!({"shortest_edge": least, "longest_edge": most});
        let images = json!({"size": size(100, 900)});
        for (options, expected) in [
            (json!({"max_pixels": 4e2}), json!({"size": size(100, 400), "max_pixels": 400})),
            (json!({"min_pixels": 200}), json!({"size": size(200, 900), "min_pixels": 200})),
            (
                json!({"max_pixels": 50}),
                json!({"size": size(50, 50), "min_pixels": 50, "max_pixels": 50}),
            ),
        ] {
            assert_eq!(applied(IMAGES, &images, options.clone()).unwrap(), expected);
            let whole = json!({"image_processor": images, "video_processor": images});
            let expected = json!({"image_processor": expected, "video_processor": images});
            assert_eq!(applied(WHOLE, &whole, options).unwrap(), expected);
        }

        let older = json!({"min_pixels": 1, "max_pixels": 2});
        let options = json!({"size": size(3, 4)});
        assert_eq!(applied(IMAGES, &older, options.clone()).unwrap(), options);
        let frames = json!({"video_processor_type": "Qwen2VLVideoProcessor"});
        assert_eq!(applied(VIDEOS, &frames, older.clone()).unwrap()["max_pixels"], 2);
        for wrong in [json!({"max_pixels": "1"}), json!({"min_pixels": 2, "max_pixels": 1})] {
            assert!(applied(IMAGES, &older, wrong).unwrap_err().to_string().contains("max_pixels"));
        }
    }
}
