//! Curves with no more points than a chart can show.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use axum::extract::{Query, State};
use axum::http::header;
use axum::response::{IntoResponse, Response};
use oarlock_store::Result;
use oarlock_store::metrics::{Ranks, is_system, write_csv};
use oarlock_types::{Number, Point};
use serde::Deserialize;
use serde_json::{Value as Json, json};

use crate::runs::Target;
use crate::{Site, failure};

const BUCKETS: usize = 400;
const MOST_CHARTS: usize = 48;
const MOST_LINES: usize = 32;

#[derive(Deserialize)]
pub(crate) struct Wanted {
    id: String,
    #[serde(default)]
    system: bool,
    /// A number, or `all`.
    #[serde(default)]
    rank: String,
    #[serde(default)]
    search: String,
    from: Option<f64>,
    to: Option<f64>,
}

/// Each bucket's lowest and highest point and its first that is not finite, so that no spike is lost.
fn thinned(points: &[Point]) -> Vec<Point> {
    if points.len() <= 2 * BUCKETS {
        return points.into();
    }
    let (size, mut kept) = (points.len().div_ceil(BUCKETS), BTreeSet::from([0, points.len() - 1]));
    for (number, bucket) in points.chunks(size).enumerate() {
        let values = || (number * size..).zip(bucket.iter().map(|point| point.value));
        let finite = || values().filter(|(_, value)| value.is_finite());
        let order = |a: &(usize, f64), b: &(usize, f64)| a.1.total_cmp(&b.1);
        let picks =
            [finite().min_by(order), finite().max_by(order), values().find(|(_, value)| !value.is_finite())];
        kept.extend(picks.into_iter().flatten().map(|(place, _)| place));
    }
    kept.into_iter().map(|place| points[place]).collect()
}

/// For each of those points, the mean of its neighbours. Smoothing the extremes would follow the outliers.
fn means(points: &[Point], shown: &[Point]) -> Vec<Number> {
    let reach = points.len().div_ceil(BUCKETS) / 2;
    let mean = |point: &Point| {
        let at = points.partition_point(|other| other.step < point.step);
        let near = &points[at.saturating_sub(reach)..points.len().min(at + reach + 1)];
        let finite = near.iter().map(|other| other.value).filter(|value| value.is_finite());
        Number(finite.clone().sum::<f64>() / finite.count() as f64)
    };
    if shown.len() < points.len() { shown.iter().map(mean).collect() } else { Vec::new() }
}

pub(crate) fn curves(site: &Site, wanted: Wanted) -> Result<Json> {
    let open = site.open(&wanted.id)?;
    let (jobs, mut metrics) = (open.view(&wanted.id)?.0.jobs, open.metrics.lock());
    metrics.read(&jobs, wanted.system)?;
    let (search, mut names, mut all_ranks) = (wanted.search.to_lowercase(), BTreeSet::new(), BTreeSet::new());
    for (name, ranks) in
        jobs.iter().flat_map(|job| metrics.names(job)).filter(|(name, _)| is_system(name) == wanted.system)
    {
        all_ranks.extend(ranks);
        names.extend(name.to_lowercase().contains(&search).then_some(name));
    }
    let mut charts: BTreeMap<_, _> =
        names.iter().take(MOST_CHARTS).map(|name| (*name, (Vec::new(), 0))).collect();
    let ranks = wanted
        .rank
        .parse()
        .map_or(if wanted.rank == "all" { Ranks::All } else { Ranks::Lowest }, Ranks::Only);
    for job in &jobs {
        for curve in
            metrics.curves(job, |name| names.iter().take(MOST_CHARTS).any(|each| *each == name), ranks)
        {
            let Some((lines, count)) = charts.get_mut(curve.name) else { continue };
            *count += 1;
            if lines.len() < MOST_LINES {
                let before = |limit: f64| curve.points.partition_point(|point| (point.step as f64) < limit);
                let start = wanted.from.map_or(0, before).saturating_sub(1);
                let end = wanted.to.map_or(usize::MAX, |to| before(to) + 1).clamp(start, curve.points.len());
                let shown = thinned(&curve.points[start..end]);
                lines.push(json!({
                    "job": job.id,
                    "task": job.task,
                    "rank": curve.rank,
                    "count": curve.points.len(),
                    "last": curve.points.last().map(|last| Number(last.value)),
                    "steps": Vec::from_iter(shown.iter().map(|point| point.step)),
                    "values": Vec::from_iter(shown.iter().map(|point| Number(point.value))),
                    "means": means(&curve.points[start..end], &shown),
                }));
            }
        }
    }
    let charts = charts.into_iter().filter(|(_, (_, count))| *count > 0);
    let charts: Json =
        charts.map(|(name, (lines, count))| json!({"name": name, "lines": lines, "count": count})).collect();
    Ok(json!({"charts": charts, "more": names.len().saturating_sub(MOST_CHARTS), "ranks": all_ranks}))
}

pub(crate) async fn csv(State(site): State<Arc<Site>>, Query(Target { id }): Query<Target>) -> Response {
    let write = move || {
        let (open, mut table) = (site.open(&id)?, Vec::new());
        let (jobs, mut metrics) = (open.view(&id)?.0.jobs, open.metrics.lock());
        metrics.read(&jobs, false)?;
        let of =
            |job| metrics.curves(job, |name| !is_system(name), Ranks::All).map(move |curve| (job, curve));
        write_csv(&mut table, jobs.iter().flat_map(of))?;
        Result::Ok(table)
    };
    let headers =
        [(header::CONTENT_TYPE, "text/csv; charset=utf-8"), (header::CONTENT_DISPOSITION, "attachment")];
    oarlock_os::off_loop(write).await.map_or_else(failure, |table| (headers, table).into_response())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn thinning_keeps_the_ends_a_spike_and_a_nan() {
        let mut points: Vec<_> = (0..100_000).map(|step| Point { step, micros: 0, value: 1.0 }).collect();
        (points[777].value, points[50_001].value, points[90_123].value) = (9.0, -9.0, f64::NAN);
        let steps: Vec<_> = thinned(&points).iter().map(|point| point.step).collect();
        assert!(steps.len() <= 3 * BUCKETS && steps.is_sorted());
        assert!([0, 777, 50_001, 90_123, 99_999].iter().all(|step| steps.contains(step)));
    }
}
