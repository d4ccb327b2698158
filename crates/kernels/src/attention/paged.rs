use tch::Tensor;

use super::paged_tuned::{self, Schedule};
use crate::backend::Backend;
use crate::cpu::{Isa, with_element};
use crate::flops::matmul_span;
use crate::types::{Heads, KvBlocks, Span};

pub(super) fn trace_span(heads: Heads, spans: &[Span]) -> ferl_base::trace::Span {
    let scores = spans.iter().map(|span| heads.scores(span.positions.clone()));
    matmul_span("paged attention", (heads.width + heads.value_width) * scores.sum::<usize>())
}

/// Stores the new keys and values in `cache`, then attends to it. Returns [T, H e].
///
/// All new keys and values are stored before any is read, so a span may use blocks that another
/// span fills in this call.
pub fn paged_attention(
    qkv: &Tensor,
    sinks: Option<&Tensor>,
    cache: &mut KvBlocks,
    layer: usize,
    spans: &[Span],
) -> Tensor {
    let tuned = tuned_schedule(cache, spans);
    attend(qkv, sinks, cache, layer, spans, tuned.as_ref())
}

/// The CPU's tasks for a pass, or `None` if the cache is not one that the tuned kernel takes.
pub(super) fn tuned_schedule(cache: &KvBlocks, spans: &[Span]) -> Option<(Isa, Schedule)> {
    match Backend::of(&cache.keys) {
        Backend::Cpu(isa) => Some((isa, Schedule::new(spans, cache.heads))),
        Backend::Plain => None,
    }
}

pub(super) fn attend(
    qkv: &Tensor,
    sinks: Option<&Tensor>,
    cache: &mut KvBlocks,
    layer: usize,
    spans: &[Span],
    tuned: Option<&(Isa, Schedule)>,
) -> Tensor {
    let _span = trace_span(cache.heads, spans);
    let Some((isa, schedule)) = tuned else {
        return plain::attend(qkv, sinks, cache, layer, spans);
    };
    with_element!(qkv, T => paged_tuned::attend::<T>(*isa, qkv, sinks, cache, layer, spans, schedule))
}

mod plain {
    use tch::Tensor;

    use super::super::plain;
    use super::{KvBlocks, Span};
    use crate::cpu::pieces;

    pub fn attend(
        qkv: &Tensor,
        sinks: Option<&Tensor>,
        cache: &mut KvBlocks,
        layer: usize,
        spans: &[Span],
    ) -> Tensor {
        let heads = cache.heads;
        let index = |values: Vec<i64>| ferl_tensor::vector(&values, qkv.device());
        let [q, k, v] = heads.split(qkv);
        // Both as [blocks, B, G, width].
        let mut keys = cache.keys.select(1, layer as i64).permute([0, 3, 1, 2]);
        let mut values = cache.values.select(1, layer as i64).permute([0, 2, 1, 3]);
        let (blocks, places) =
            spans.iter().flat_map(Span::slots).map(|(b, p)| (b as i64, p as i64)).unzip();
        let slots = [Some(index(blocks)), Some(index(places))];
        for (cache, new) in [(&mut keys, k), (&mut values, v)] {
            let _ =
                cache.index_put_(&slots, &new.unflatten(1, [heads.key_value as i64, -1]), false);
        }
        let mut outputs = Vec::new();
        let mut row = 0;
        for span in spans.iter().map(|span| span.windowed(heads)) {
            let blocks = index(span.blocks.iter().map(|&block| block.into()).collect());
            let [k, v] =
                [&keys, &values].map(|x| x.index_select(0, &blocks).flatten(2, 3).flatten(0, 1));
            for piece in
                pieces(span.positions.clone(), plain::queries_at_once(heads, span.positions.end))
            {
                let (first, end) = (heads.first_seen(piece.start) as i64, piece.end as i64);
                let [k, v] = [&k, &v].map(|x| x.slice(0, first, end, 1));
                let q = q.narrow(0, row, piece.len() as i64);
                outputs.push(plain::Run::new([&q, &k, &v], sinks, heads).attend());
                row += piece.len() as i64;
            }
        }
        Tensor::cat(&outputs, 0).to_kind(qkv.kind())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use tch::{Device, Kind};

    use super::super::packed_attention;
    use super::super::testing::any_heads;
    use super::*;
    use crate::testing::{
        assert_close, assert_rounded, bf16, coarse_noise, noise, seeded, with_threads,
    };
    use crate::types::{BLOCK_TOKENS, Segment};

    /// Feeds two sequences whose blocks interleave, `step` tokens of each at a time. The entries
    /// of their tables that the window has left name no block.
    fn in_steps(
        isa: Option<Isa>,
        qkv: &Tensor,
        sinks: Option<&Tensor>,
        heads: Heads,
        step: usize,
    ) -> Tensor {
        let len = qkv.size()[1] as usize;
        let mut cache = KvBlocks::new(8, 2, heads, (qkv.kind(), Device::Cpu));
        let _ = (cache.keys.fill_(f64::NAN), cache.values.fill_(f64::NAN));
        let outputs: Vec<Tensor> = crate::cpu::pieces(0..len, step)
            .map(|positions| {
                let new =
                    qkv.narrow(1, positions.start as i64, positions.len() as i64).flatten(0, 1);
                let mut tables = [[7, 0, 5, 2], [1, 6, 3, 4]];
                let unseen = heads.first_seen(positions.start) / BLOCK_TOKENS;
                tables.iter_mut().for_each(|table| table[..unseen].fill(u32::MAX));
                let spans =
                    tables.each_ref().map(|blocks| Span { positions: positions.clone(), blocks });
                let tuned = isa.map(|isa| (isa, Schedule::new(&spans, heads)));
                attend(&new, sinks, &mut cache, 1, &spans, tuned.as_ref()).unflatten(0, [2, -1])
            })
            .collect();
        Tensor::cat(&outputs, 1).flatten(0, 1)
    }

    proptest! {
        #![proptest_config(seeded(32))]

        #[test]
        fn agrees_with_packed_attention_however_tokens_arrive(
            len in 1..128usize, step in 1..40usize, heads in any_heads(1..8), has_sinks: bool,
        ) {
            let sinks = has_sinks.then(|| noise(2, &[heads.query]));
            let sinks = sinks.as_ref();
            let qkv = coarse_noise(1, &[2, len, heads.qkv_width()]);
            let segments = [0..len, len..2 * len].map(|rows| Segment { rows, prefix: Vec::new() });
            let expected = packed_attention(&qkv.flatten(0, 1), sinks, heads, &segments);
            assert_close(&in_steps(None, &qkv, sinks, heads, step), &expected, 1e-5);
            let at_once = in_steps(Some(Isa::best()), &qkv, sinks, heads, len);
            assert_close(&at_once, &expected, 1e-5);
            for isa in Isa::available() {
                prop_assert!(in_steps(Some(isa), &qkv, sinks, heads, step).equal(&at_once));
                assert_rounded(&in_steps(Some(isa), &bf16(&qkv), sinks, heads, step), &expected);
            }
        }

        #[test]
        fn sequences_that_share_blocks_get_the_bits_that_each_gets_alone(
            // How many of the prompt's blocks each shares, and its own tokens.
            sequences in proptest::collection::vec((0..4usize, 1..64usize), 2..24), heads in any_heads(1..5),
        ) {
            let mut cache = KvBlocks::new(3 + 2 * sequences.len(), 1, heads, (Kind::Float, Device::Cpu));
            let _ = (cache.keys.fill_(f64::NAN), cache.values.fill_(f64::NAN));
            let mut feed = |seed: usize, span: Span| {
                let qkv = noise(seed as u32, &[span.positions.len(), heads.qkv_width()]);
                (qkv.get(-1), paged_attention(&qkv, None, &mut cache, 0, &[span]).get(-1))
            };
            let _ = feed(99, Span { positions: 0..3 * BLOCK_TOKENS, blocks: &[0, 1, 2] });
            let tables: Vec<Vec<u32>> = (0..).zip(&sequences)
                .map(|(index, &(shared, _))| (0..shared as u32).chain([3 + 2 * index, 4 + 2 * index]).collect())
                .collect();
            let (mut spans, mut last_tokens) = (Vec::new(), Vec::new());
            for (seed, (&(shared, own), blocks)) in sequences.iter().zip(&tables).enumerate() {
                let end = shared * BLOCK_TOKENS + own;
                last_tokens.push(feed(seed, Span { positions: end - own..end, blocks }));
                spans.push(Span { positions: end - 1..end, blocks });
            }
            let (qkv, alone): (Vec<_>, Vec<_>) = last_tokens.into_iter().unzip();
            // The fewer the threads, the more sequences are scored together.
            for threads in [1, 3] {
                let qkv = Tensor::stack(&qkv, 0);
                let together = with_threads(threads, || paged_attention(&qkv, None, &mut cache, 0, &spans));
                prop_assert!(together.equal(&Tensor::stack(&alone, 0)));
            }
        }
    }

    #[test]
    fn a_crowd_whose_heads_share_tasks_gets_the_bits_that_each_gets_alone() {
        let (heads, crowd) =
            (Heads { value_width: 7, ..Heads::new(6, 3, 10) }, 2 * crate::cpu::threads());
        let mut cache = KvBlocks::new(2 * crowd, 2, heads, (Kind::Float, Device::Cpu));
        let tables: Vec<_> = (0..crowd as u32).map(|index| [2 * index, 2 * index + 1]).collect();
        let spans: Vec<_> = tables.iter().map(|blocks| Span { positions: 0..40, blocks }).collect();
        let qkv = noise(1, &[crowd, 40, heads.qkv_width()]);
        let sinks = noise(2, &[heads.query]);
        let alone = (0..).zip(&spans).map(|(index, span)| {
            paged_attention(
                &qkv.get(index),
                Some(&sinks),
                &mut cache,
                1,
                std::slice::from_ref(span),
            )
            .get(-1)
        });
        let alone = Tensor::stack(&alone.collect::<Vec<_>>(), 0);
        let last: Vec<_> = spans.iter().map(|span| Span { positions: 39..40, ..*span }).collect();
        assert!(
            paged_attention(&qkv.select(1, -1), Some(&sinks), &mut cache, 1, &last).equal(&alone)
        );
    }
}
