//! A checkpoint's tensor as it would be stored without quantisation.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::ops::Range;

use ferl_base::{Error, Result};
use safetensors::Dtype;
use tch::{Device, Kind, Tensor};

use crate::quantisation::Quantisation;
use crate::ranges::{PIECE, narrow, pieces};
use crate::raw_tensor::RawTensor;

/// The values of MXFP4 that share a scale.
const MX_BLOCK: usize = 32;
/// E2M1's magnitudes. Its highest bit is the sign.
const E2M1: [f32; 8] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];
/// What E8M0 adds to an exponent.
const E8M0_BIAS: i64 = 127;

#[derive(Clone)]
pub(crate) enum StoredTensor {
    Plain(RawTensor),
    /// `values` [.., R, C], and `scales` [.., R / block rows, C / block columns] rounded up.
    Fp8 {
        values: RawTensor,
        scales: RawTensor,
        block: [usize; 2],
    },
    /// [E, inputs, outputs], from `blocks` [E, outputs, inputs / 32, 16] with two values in a byte,
    /// and `scales` [E, outputs, inputs / 32].
    Mxfp4 {
        blocks: RawTensor,
        scales: RawTensor,
    },
}

impl StoredTensor {
    /// Pairs the quantised ones among `raw` with their scales, and names them as plain weights.
    pub fn pair(
        mut raw: BTreeMap<String, RawTensor>,
        quantisation: Option<Quantisation>,
    ) -> Result<BTreeMap<String, Self>> {
        let mut tensors = BTreeMap::new();
        let (value_suffix, scale_suffix) = match quantisation {
            Some(Quantisation::Mxfp4) => ("_blocks", "_scales"),
            _ => ("", "_scale_inv"),
        };
        let names = raw.keys().filter_map(|name| name.strip_suffix(scale_suffix));
        for name in Vec::from_iter(names.map(str::to_owned)) {
            let Some(quantisation) = quantisation else { break };
            let Some(values) = raw.remove(&format!("{name}{value_suffix}")) else { continue };
            let Some(scales) = raw.remove(&format!("{name}{scale_suffix}")) else { continue };
            // Converted weights take their inputs as they are.
            raw.remove(&format!("{}activation_scale", name.trim_end_matches("weight")));
            raw.remove(&format!("{name}_activation_scale"));
            tensors.insert(name.clone(), Self::quantised(&name, values, scales, quantisation)?);
        }
        tensors.extend(raw.into_iter().map(|(name, raw)| (name, Self::Plain(raw))));
        Ok(tensors)
    }

    fn quantised(
        name: &str,
        values: RawTensor,
        scales: RawTensor,
        quantisation: Quantisation,
    ) -> Result<Self> {
        let are_exponents = [Dtype::U8, Dtype::F8_E8M0].contains(&scales.dtype);
        match (quantisation, values.dtype, &values.shape[..]) {
            (Quantisation::Mxfp4, Dtype::U8, &[experts, outputs, groups, 16])
                if are_exponents && scales.shape == [experts, outputs, groups] =>
            {
                return Ok(Self::Mxfp4 { blocks: values, scales });
            }
            (
                Quantisation::Fp8 { block },
                Dtype::F8_E4M3,
                &[ref batch @ .., rows @ (1..), columns @ (1..)],
            ) if are_exponents || scales.is_float() => {
                let block = block.map_or([rows, columns], |block| block.map(NonZeroUsize::get));
                let grid = [rows.div_ceil(block[0]), columns.div_ceil(block[1])];
                if scales.shape == [batch, &grid].concat()
                    || (grid == [1, 1] && scales.numel() == batch.iter().product::<usize>())
                {
                    return Ok(Self::Fp8 { values, scales, block });
                }
            }
            _ => {}
        }
        let [values_text, scales_text] =
            [&values, &scales].map(|raw| format!("{:?} {:?}", raw.dtype, raw.shape));
        Err(Error::new(
            values.path.display(),
            format!(
                "`{name}` is {values_text} with scales {scales_text}, which is not the \
                 {quantisation} that `quantization_config` describes"
            ),
            "check that the weights and their config belong together, or use unquantised weights",
        ))
    }

    pub fn shape(&self) -> Vec<usize> {
        match self {
            Self::Plain(raw) | Self::Fp8 { values: raw, .. } => raw.shape.clone(),
            Self::Mxfp4 { scales: RawTensor { shape, .. }, .. } => {
                vec![shape[0], shape[2] * MX_BLOCK, shape[1]]
            }
        }
    }

    /// The number of values that are converted together: a row of FP8, or an expert of MXFP4.
    fn unit(&self) -> usize {
        match self {
            Self::Plain(_) => 1,
            Self::Fp8 { values, .. } => values.shape[values.shape.len() - 1],
            Self::Mxfp4 { .. } => self.shape()[1..].iter().product::<usize>().max(1),
        }
    }

    /// Ranges that cover all values, and are cheap to [read](Self::read) one at a time.
    pub fn pieces(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        pieces(0..self.shape().iter().product(), PIECE.next_multiple_of(self.unit()))
    }

    /// Some values, counted row by row, as a vector in the stored dtype. Quantised ones are f32.
    pub fn read(&self, range: Range<usize>) -> Result<Tensor> {
        let unit = self.unit();
        let units = range.start / unit..range.end.div_ceil(unit);
        let skipped = units.start * unit;
        let values = match self {
            Self::Plain(raw) => return raw.read(range),
            Self::Fp8 { values, scales, block } => fp8_rows(values, scales, *block, units)?,
            Self::Mxfp4 { blocks, scales } => mxfp4_experts(blocks, scales, units)?,
        };
        Ok(narrow(&values.reshape(-1), 0, &(range.start - skipped..range.end - skipped)))
    }
}

/// Some `rows` [rows, C], counted through all the matrices of `values`.
fn fp8_rows(
    values: &RawTensor,
    scales: &RawTensor,
    [block_rows, block_columns]: [usize; 2],
    rows: Range<usize>,
) -> Result<Tensor> {
    let &[.., height, width] = &values.shape[..] else { unreachable!("checked when paired") };
    let (grid_rows, grid_columns) = (height.div_ceil(block_rows), width.div_ceil(block_columns));
    let grid_row = |row: usize| row / height * grid_rows + row % height / block_rows;
    let (first, last) = (grid_row(rows.start), grid_row(rows.end - 1));
    let stored = scales.read(first * grid_columns..(last + 1) * grid_columns)?.to_kind(Kind::Float);
    let grid = if scales.is_float() { stored } else { (stored - E8M0_BIAS).exp2() };
    let indices = |of: Vec<usize>| {
        ferl_tensor::vector(&Vec::from_iter(of.into_iter().map(|i| i as i64)), Device::Cpu)
    };
    let factors = (grid.view([-1, grid_columns as i64]))
        .index_select(1, &indices((0..width).map(|column| column / block_columns).collect()))
        .index_select(0, &indices(rows.clone().map(|row| grid_row(row) - first).collect()));
    let values = values.read(rows.start * width..rows.end * width)?.to_kind(Kind::Float);
    Ok(values.view_as(&factors) * factors)
}

/// Some `experts` [experts, inputs, outputs].
fn mxfp4_experts(blocks: &RawTensor, scales: &RawTensor, experts: Range<usize>) -> Result<Tensor> {
    let of_experts = |raw: &RawTensor| {
        let len = raw.numel() / raw.shape[0];
        raw.read(experts.start * len..experts.end * len).map(|bytes| bytes.to_kind(Kind::Int))
    };
    // The two values of each byte, of which the low half comes first.
    let value = |code: usize| if code < 8 { E2M1[code] } else { -E2M1[code - 8] };
    let pairs = Vec::from_iter((0..256).flat_map(|byte| [byte % 16, byte / 16]).map(value));
    let pairs = ferl_tensor::vector(&pairs, Device::Cpu).view([256, 2]);
    let values = pairs.index_select(0, &of_experts(blocks)?).view([-1, MX_BLOCK as i64]);
    let exponents = (of_experts(scales)? - E8M0_BIAS).unsqueeze(1);
    Ok(values.ldexp(&exponents).view([experts.len() as i64, scales.shape[1] as i64, -1]).mt())
}
