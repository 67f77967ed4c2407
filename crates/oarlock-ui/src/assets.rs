//! The page's own files, which are inside the library.

use axum::http::{StatusCode, Uri, header};
use axum::response::{IntoResponse, Response};

use crate::refusal;

macro_rules! embedded {
    ($($name:literal),*) => { &[$(($name, include_str!(concat!("../assets/", $name)))),*] };
}

const FILES: &[(&str, &str)] = embedded![
    "api.js",
    "charts.js",
    "compare.js",
    "dom.js",
    "format.js",
    "graph.js",
    "icon.svg",
    "job.js",
    "logs.js",
    "main.js",
    "models.js",
    "plot.js",
    "run.js",
    "runs.js",
    "style.css",
    "timeline.js",
    "uplot/uPlot.iife.min.js",
    "uplot/uPlot.min.css",
    "values.js"
];

pub(crate) async fn asset(uri: Uri) -> Response {
    let file = FILES.iter().find(|(name, _)| uri.path().strip_prefix("/assets/") == Some(name));
    let (kind, text) = match (file, uri.path().split('/').nth(1)) {
        (Some((name, text)), _) if name.ends_with(".js") => ("text/javascript", *text),
        (Some((name, text)), _) if name.ends_with(".css") => ("text/css", *text),
        (Some((_, text)), _) => ("image/svg+xml", *text),
        (None, Some("" | "runs" | "compare" | "models")) => {
            ("text/html", include_str!("../assets/index.html"))
        }
        _ => return refusal(StatusCode::NOT_FOUND, "there is no such page"),
    };
    ([(header::CONTENT_TYPE, format!("{kind}; charset=utf-8"))], text).into_response()
}
