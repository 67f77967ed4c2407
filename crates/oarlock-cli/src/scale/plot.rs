//! Three panels of curves over the number of nodes, as SVG.

use itertools::Itertools;

/// Okabe and Ito's, which readers who are colour-blind can tell apart.
const COLOURS: [&str; 7] = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000"];
const GREY: &str = "#888";
const TITLES: [&str; 3] = ["Time (s)", "Speed-up", "Efficiency (%)"];
const PANEL: f64 = 320.;
const WIDTH: f64 = 250.;
const HEIGHT: f64 = 200.;
const LEFT: f64 = 55.;
const TOP: f64 = 70.;
const LINE: f64 = 20.;

/// The nodes, and a value for each panel.
pub(super) type Point = (u32, [f64; 3]);
type Curve = (String, Vec<Point>);

fn text(x: f64, y: f64, words: &str, style: &str) -> String {
    let words = quick_xml::escape::escape(words.replace(char::is_control, " "));
    format!(r#"<text x="{x:.1}" y="{y:.1}" {style}>{words}</text>"#)
}

fn line(points: &[(f64, f64)], colour: &str, style: &str) -> String {
    let points = points.iter().map(|(x, y)| format!("{x:.1},{y:.1}")).join(" ");
    format!(r#"<polyline points="{points}" fill="none" stroke="{colour}" {style}/>"#)
}

/// Round values, from 0 to at least `highest`, and how many decimals they need.
fn ticks(highest: f64) -> (Vec<f64>, usize) {
    let unit = 10f64.powf((highest / 5.).log10().floor());
    let step = unit * [1., 2., 5.].into_iter().find(|factor| unit * factor * 5.001 >= highest).unwrap_or(10.);
    let values = (0..=(highest / step).ceil() as u32).map(|index| step * f64::from(index));
    (values.collect(), (-step.log10() - 0.01).ceil() as usize)
}

/// `counts` are the numbers of nodes, in order, and not empty.
fn panel(column: usize, curves: &[Curve], counts: &[u32]) -> Vec<String> {
    let growth = |nodes: u32| f64::from(nodes) / f64::from(counts[0]);
    let ideal =
        counts.iter().filter_map(|&nodes| Some((nodes, [None, Some(growth(nodes)), Some(100.)][column]?)));
    let values = curves.iter().flat_map(|(_, points)| points).map(|(_, values)| values[column]);
    let (ticks, decimals) = ticks(values.chain(ideal.clone().map(|(_, value)| value)).fold(0., f64::max));
    let (left, span) = (LEFT + column as f64 * PANEL, growth(counts[counts.len() - 1]).ln());
    let x = |nodes| left + 10. + (WIDTH - 20.) * if span > 0. { growth(nodes).ln() / span } else { 0.5 };
    let y = |value: f64| TOP + HEIGHT * (1. - value / ticks[ticks.len() - 1]);

    let mut parts = vec![
        text(left + WIDTH / 2., TOP - 14., TITLES[column], r#"font-weight="bold""#),
        text(left + WIDTH / 2., TOP + HEIGHT + 36., "nodes", ""),
    ];
    for &tick in &ticks {
        parts.push(line(&[(left, y(tick)), (left + WIDTH, y(tick))], "#e2e2e2", ""));
        parts.push(text(left - 6., y(tick) + 4., &format!("{tick:.decimals$}"), r#"text-anchor="end""#));
    }
    parts.extend(counts.iter().map(|&nodes| text(x(nodes), TOP + HEIGHT + 18., &nodes.to_string(), "")));
    let ideal = ideal.map(|(nodes, value)| (x(nodes), y(value))).collect_vec();
    parts.push(line(&ideal, GREY, r#"stroke-dasharray="4 4""#));
    for ((_, points), colour) in curves.iter().zip(COLOURS.iter().cycle()) {
        let points = points.iter().map(|(nodes, values)| (x(*nodes), y(values[column]))).collect_vec();
        parts.push(line(&points, colour, r#"stroke-width="2""#));
        parts.extend(
            points
                .iter()
                .map(|(x, y)| format!(r#"<circle cx="{x:.1}" cy="{y:.1}" r="3.5" fill="{colour}"/>"#)),
        );
    }
    parts
}

pub(super) fn svg(title: &str, curves: &[Curve]) -> String {
    let counts =
        curves.iter().flat_map(|(_, points)| points).map(|(nodes, _)| *nodes).sorted().dedup().collect_vec();
    let mut parts = vec![text(LEFT, 26., title, r#"text-anchor="start" font-size="16" font-weight="bold""#)];
    if !counts.is_empty() {
        parts.extend((0..TITLES.len()).flat_map(|column| panel(column, curves, &counts)));
    }
    let mut y = TOP + HEIGHT + 44.;
    let legend = curves.iter().map(|(label, _)| label.as_str()).zip(COLOURS.into_iter().cycle());
    for (label, colour) in legend.chain([("ideal", GREY)]) {
        y += LINE;
        parts.push(line(&[(LEFT, y - 4.), (LEFT + 20., y - 4.)], colour, r#"stroke-width="3""#));
        parts.push(text(LEFT + 28., y, label, r#"text-anchor="start""#));
    }
    let size = format!(r#"width="{}" height="{}""#, 3. * PANEL + 10., y + LINE);
    let style = r##"font-family="sans-serif" font-size="12" fill="#222" text-anchor="middle""##;
    let opening = format!(r#"<svg xmlns="http://www.w3.org/2000/svg" {size} {style}>"#);
    format!("{opening}\n<rect {size} fill=\"white\"/>\n{}\n</svg>\n", parts.join("\n"))
}
