//! One key head's share of a layer's tensors.

use std::array::from_fn;

use tch::Tensor;

use crate::cpu::{Element, Mat, MatMut, values, values_mut};
use crate::delta::weights::ByHead;
use crate::types::{DeltaHeads, Recurrence};

pub struct Head<'a, T> {
    /// The head's columns of the projections q, k, v, z, b and a.
    pub projections: [Mat<'a, T>; 6],
    /// [W, c].
    pub conv: Mat<'a>,
    pub dt_bias: &'a [f32],
    pub a_log: &'a [f32],
    pub norm: &'a [f32],
    pub eps: f32,
}

/// Where a backward pass puts the gradients of a [`Head`]. It adds to those of the weights.
pub struct HeadGradients<'a, T> {
    pub projections: [MatMut<'a, T>; 6],
    pub conv: MatMut<'a>,
    pub dt_bias: &'a mut [f32],
    pub a_log: &'a mut [f32],
    pub norm: &'a mut [f32],
}

impl<'a, T: Element> Head<'a, T> {
    pub fn all(x: Recurrence<'a>, weights: &'a ByHead) -> Vec<Self> {
        let (shape, projections) = (x.heads, Mat::of(x.projections));
        let (widths, head_widths) = (shape.widths(), shape.head_widths());
        let head = |index: usize| {
            let own = |tensor: &'a Tensor| {
                let len = tensor.numel() / shape.key;
                &values::<f32>(tensor)[index * len..][..len]
            };
            let columns = |part: usize| {
                let start = widths[..part].iter().sum::<usize>() + index * head_widths[part];
                projections.cols(start..start + head_widths[part])
            };
            Self {
                projections: from_fn(columns),
                conv: Mat::new(own(&weights.conv), shape.conv_width, shape.head_channels()),
                dt_bias: own(&weights.dt_bias),
                a_log: own(&weights.a_log),
                norm: values(&weights.norm),
                eps: x.eps as f32,
            }
        };
        (0..shape.key).map(head).collect()
    }
}

impl<'a, T: Element> HeadGradients<'a, T> {
    pub fn all(
        shape: DeltaHeads,
        projections: &'a mut Tensor,
        weights: &'a mut ByHead,
    ) -> Vec<Self> {
        let mut rest = MatMut::of(projections);
        let mut parts = shape.widths().map(|width| rest.take_cols(width));
        let ByHead { conv, dt_bias, a_log, norm } = weights;
        let mut weights = [conv, dt_bias, a_log, norm].map(|tensor| {
            let len = tensor.numel() / shape.key;
            values_mut::<f32>(tensor).chunks_mut(len)
        });
        let head = |_| {
            let [conv, dt_bias, a_log, norm] =
                weights.each_mut().map(|it| it.next().expect("a head"));
            let projections = from_fn(|part| parts[part].take_cols(shape.head_widths()[part]));
            let conv = MatMut::new(conv, shape.conv_width, shape.head_channels());
            Self { projections, conv, dt_bias, a_log, norm }
        };
        (0..shape.key).map(head).collect()
    }
}
