//! Trains only on the groups whose scores vary the most, as VAGEN's `filter` does.

use ferl_config::{VarianceFilter, VarianceFilterSettings};
use ferl_protocol::Tally;

use crate::row::{Row, groups};
use crate::statistics::{mean, variance};

/// Removes the rows of the other groups. It comes after the estimator, which sees them all.
pub(crate) fn apply(settings: &VarianceFilterSettings, rows: &mut Vec<Row>, tally: &mut Tally) {
    let options = &settings.filter_kwargs;
    let mut ranked = Vec::from_iter(
        groups(rows).map(|group| (group[0].id.group, score_variance(group, options.ddof))),
    );
    // A stable sort, so that the earlier prompt wins a tie.
    ranked.sort_by(|a, b| b.1.total_cmp(&a.1));
    let (mut kept, variances): (Vec<usize>, Vec<f64>) = ranked.into_iter().unzip();
    let (section, count, scale) = match settings.name {
        _ if variances.is_empty() => return,
        VarianceFilter::TopK => ("topk", share_of(variances.len(), options.topk), 1.0),
        VarianceFilter::TopP => {
            let count = nucleus(&variances, options.top_p);
            ("top_p", count, (count as f64 / variances.len() as f64).sqrt())
        }
    };
    kept.truncate(count);
    kept.sort_unstable();

    let mut set = |name: &str, value: f64| tally.set(format!("filter/train/{name}"), value);
    for (section, variances) in [("original", &variances[..]), (section, &variances[..count])] {
        set(&format!("{section}/mean_variance"), mean(variances));
        set(&format!("{section}/max_variance"), variances[0]);
        set(&format!("{section}/min_variance"), variances[variances.len() - 1]);
    }
    set(&format!("{section}/num_selected_groups"), count as f64);
    set(&format!("{section}/num_total_groups"), variances.len() as f64);
    set(&format!("{section}/loss_scale"), scale);
    set("original/batch_size", rows.len() as f64);
    rows.retain(|row| kept.binary_search(&row.id.group).is_ok());
    set("filtered/batch_size", rows.len() as f64);
    rows.iter_mut().flat_map(|row| &mut row.tokens.advantages).for_each(|it| *it *= scale);
}

/// The squared deviations of the episodes' scores over `size - ddof`, or 0 if that is not positive.
fn score_variance(group: &[Row], ddof: usize) -> f64 {
    let episodes = group.chunk_by(|_, next| next.continues_episode);
    let scores: Vec<f64> = episodes.map(|rows| rows.iter().map(|row| row.score).sum()).collect();
    let squares = variance(&scores) * scores.len().saturating_sub(1) as f64;
    if scores.len() > ddof { squares / (scores.len() - ddof) as f64 } else { 0.0 }
}

/// `share` of `total`, rounded up, but not for the error in a product such as 0.07 * 100.
fn share_of(total: usize, share: f64) -> usize {
    ((total as f64 * share - 1e-9).ceil() as usize).clamp(1, total)
}

/// The fewest of the falling `variances` that hold `share` of their sum. All, if that is 0.
fn nucleus(variances: &[f64], share: f64) -> usize {
    let (wanted, mut held) = (share * variances.iter().sum::<f64>(), 0.0);
    let last = variances.iter().position(|variance| {
        held += variance;
        held > 0.0 && held >= wanted
    });
    last.map_or(variances.len(), |last| last + 1)
}
