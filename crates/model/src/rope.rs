//! Rotary position frequencies, with the scalings that transformers applies to them.

use std::f64::consts::TAU;

use ferl_base::Result;
use ferl_kernels::Rotation;
use ferl_params::json::{Fields, Object};
use tch::{Device, Kind, Tensor};

#[derive(Debug, Clone)]
pub(crate) struct Rope {
    theta: f64,
    scaling: Scaling,
    mrope: Option<Mrope>,
}

/// How M-RoPE divides the frequencies among a token's time, row and column.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Mrope {
    /// The number of frequencies for each of those three axes.
    pub sections: [usize; 3],
    /// Whether the axes take turns, for as long as their sections last. Time has the rest.
    pub is_interleaved: bool,
}

impl Mrope {
    fn parse(scaling: Fields) -> Result<Option<Self>> {
        let is_interleaved = scaling.flag("mrope_interleaved")?;
        Ok(scaling.get("mrope_section")?.map(|sections| Self { sections, is_interleaved }))
    }

    fn axis(self, frequency: usize) -> usize {
        let [time, row, _] = self.sections;
        match self.is_interleaved {
            true if frequency / 3 < self.sections[frequency % 3] => frequency % 3,
            true => 0,
            false => usize::from(frequency >= time) + usize::from(frequency >= time + row),
        }
    }
}

/// What RoPE keeps on the device, for heads of which it turns d features.
#[derive(Debug)]
pub(crate) struct Frequencies {
    /// f32 [d/2]: radians for each position.
    radians: Tensor,
    /// i64 [d/2]: the axis whose position each frequency takes under M-RoPE.
    axes: Option<Tensor>,
}

#[derive(Debug, Clone)]
enum Scaling {
    None,
    Linear { factor: f64 },
    Llama3 { factor: f64, original_length: f64, low: f64, high: f64 },
    Yarn { factor: f64, original_length: f64, slow: f64, fast: f64, truncate: bool, amplitude: f64 },
}

const SCALING_FIELDS: [&str; 15] = [
    "type",
    "rope_type",
    "factor",
    "original_max_position_embeddings",
    "low_freq_factor",
    "high_freq_factor",
    "beta_fast",
    "beta_slow",
    "truncate",
    "attention_factor",
    "mrope_section",
    "mrope_interleaved",
    // Other engines' fields, which transformers ignores.
    "attn_factor",
    "extrapolation_factor",
    "finetuned",
];

/// Rewrites transformers 5's `rope_parameters` as `rope_theta` and `rope_scaling`, which every
/// version reads.
pub(crate) fn normalise(config: &mut Object) {
    let parameters = config.shift_remove("rope_parameters");
    let scaling = config.get("rope_scaling").filter(|scaling| !scaling.is_null()).cloned();
    let Some(serde_json::Value::Object(mut scaling)) = scaling.or(parameters) else {
        return;
    };
    for name in ["rope_theta", "partial_rotary_factor"] {
        if let Some(value) = scaling.shift_remove(name) {
            config.insert(name.into(), value);
        }
    }
    if scaling.is_empty() {
        // It says nothing of scaling, so as an override it leaves the model's own in place.
        config.shift_remove("rope_scaling");
    } else if scaling.values().all(|kind| kind == "default") {
        config.insert("rope_scaling".into(), serde_json::Value::Null);
    } else {
        config.insert("rope_scaling".into(), scaling.into());
    }
}

impl Rope {
    pub fn parse(config: Fields, max_positions: usize) -> Result<Self> {
        let theta = config.get("rope_theta")?.unwrap_or(10_000.0);
        let Some(object) = config.get::<Object>("rope_scaling")? else {
            return Ok(Self { theta, scaling: Scaling::None, mrope: None });
        };
        let fields = Fields { object: &object, ..config };
        let refuse = |what: String| {
            config.error(
                format!("`rope_scaling` has {what}, which ferl does not support"),
                "the supported types are default, linear, llama3 and yarn; model.override_config can change it",
            )
        };
        let kind: String = fields
            .get("type")
            .and_then(|old| fields.get("rope_type").map(|new| new.or(old)))?
            .ok_or_else(|| refuse("no `rope_type`".into()))?;
        // transformers prefers the config's own field to the scaling's.
        let name = "original_max_position_embeddings";
        let original_length =
            config.get(name)?.or(fields.get(name)?).unwrap_or(max_positions as f64);
        let scaling = match kind.as_str() {
            "default" => Scaling::None,
            "linear" => Scaling::Linear { factor: fields.require("factor")? },
            "llama3" => Scaling::Llama3 {
                factor: fields.require("factor")?,
                original_length,
                low: fields.require("low_freq_factor")?,
                high: fields.require("high_freq_factor")?,
            },
            "yarn" => {
                let factor: f64 = fields.require("factor")?;
                Scaling::Yarn {
                    factor,
                    original_length,
                    slow: fields.get("beta_slow")?.unwrap_or(1.0),
                    fast: fields.get("beta_fast")?.unwrap_or(32.0),
                    truncate: fields.get("truncate")?.unwrap_or(true),
                    amplitude: fields
                        .get("attention_factor")?
                        .unwrap_or(1.0 + 0.1 * factor.max(1.0).ln()),
                }
            }
            _ => return Err(refuse(format!("the type `{kind}`"))),
        };
        match object
            .iter()
            .find(|(name, value)| !value.is_null() && !SCALING_FIELDS.contains(&name.as_str()))
        {
            Some((name, _)) => Err(refuse(format!("the field `{name}`"))),
            None => Ok(Self { theta, scaling, mrope: Mrope::parse(fields)? }),
        }
    }

    /// Sections that follow one another must cover the frequencies exactly.
    pub fn check_sections(&self, config: Fields, head_width: usize) -> Result<()> {
        let Some(Mrope { sections, is_interleaved: false }) = self.mrope else { return Ok(()) };
        let pairs = head_width / 2;
        if sections.into_iter().try_fold(0, usize::checked_add) == Some(pairs) {
            return Ok(());
        }
        let cause = format!("`mrope_section` is {sections:?}, but a head has {pairs} frequencies");
        Err(config.error(cause, "its entries must add up to that number"))
    }

    /// The context that the scaling is meant for, where that is more than the config's own.
    pub fn extended_length(&self) -> usize {
        match self.scaling {
            Scaling::Yarn { factor, original_length, .. } => (factor * original_length) as usize,
            _ => 0,
        }
    }

    pub fn frequencies(&self, head_width: usize, device: Device) -> Frequencies {
        let axes = self.mrope.map(|mrope| {
            let axes = Vec::from_iter((0..head_width / 2).map(|pair| mrope.axis(pair) as i64));
            ferl_tensor::vector(&axes, device)
        });
        Frequencies { radians: self.radians(head_width).to_device(device), axes }
    }

    /// They start in f32, so that they round as transformers' do.
    fn radians(&self, head_width: usize) -> Tensor {
        let width = head_width as f64;
        let pairs = Vec::from_iter((0..head_width / 2).map(|pair| pair as f32));
        let pairs = ferl_tensor::vector(&pairs, Device::Cpu);
        let plain = Tensor::pow_scalar(self.theta, &(&pairs * 2.0 / width)).reciprocal();
        // `kept` is 1 where a frequency stays as it is, and 0 where it is divided by the factor.
        let blend = |kept: Tensor, factor: f64| {
            let kept = kept.clamp(0.0, 1.0);
            &plain * &kept + &plain / factor * (1.0 - kept)
        };
        match self.scaling {
            Scaling::None => plain,
            Scaling::Linear { factor } => plain / factor,
            Scaling::Llama3 { factor, original_length, low, high } => {
                let turns = &plain * (original_length / TAU);
                blend((turns - low) / (high - low), factor)
            }
            Scaling::Yarn { factor, original_length, slow, fast, truncate, .. } => {
                let pair_turning =
                    |turns: f64| width / 2.0 * (original_length / (turns * TAU)).log(self.theta);
                let (mut first, mut last) = (pair_turning(fast), pair_turning(slow));
                if truncate {
                    (first, last) = (first.floor(), last.ceil());
                }
                let (first, last) = (first.max(0.0), last.min(width - 1.0));
                let span = if first == last { 0.001 } else { last - first };
                blend(1.0 - (pairs - first) / span, factor)
            }
        }
    }

    /// `positions` are [T], or [3, T] under M-RoPE. Three equal rows give what one does.
    pub fn rotation(&self, frequencies: &Frequencies, positions: &Tensor) -> Rotation {
        let (Frequencies { radians, axes }, positions) =
            (frequencies, positions.to_kind(Kind::Float));
        let angles = match axes.as_ref().filter(|_| positions.dim() == 2) {
            Some(axes) => positions.tr().index_select(1, axes) * radians,
            None => positions.outer(radians),
        };
        let amplitude = match self.scaling {
            Scaling::Yarn { amplitude, .. } => amplitude,
            _ => 1.0,
        };
        Rotation { cos: angles.cos() * amplitude, sin: angles.sin() * amplitude }
    }
}
