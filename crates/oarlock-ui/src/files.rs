//! Users' files. They are named by their hashes, so no request can lead out of the store.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::{Query, State};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde::Deserialize;
use tokio_util::io::ReaderStream;

use crate::{Site, failure, refusal};

#[derive(Deserialize)]
pub(crate) struct Wanted {
    hash: String,
    #[serde(default)]
    name: String,
}

pub(crate) async fn file(
    State(site): State<Arc<Site>>,
    Query(Wanted { hash, name }): Query<Wanted>,
) -> Response {
    let (file, size) = match oarlock_os::off_loop(move || site.store.blob_by_hash(&hash)).await {
        Ok(Some(found)) => found,
        Ok(None) => return refusal(StatusCode::NOT_FOUND, "the store has no such file"),
        Err(error) => return failure(error.into()),
    };
    let kind = match name.rsplit('.').next().unwrap_or_default().to_ascii_lowercase().as_str() {
        "jpg" | "jpeg" => "image/jpeg".into(),
        "svg" => "image/svg+xml".into(),
        raster @ ("png" | "gif" | "webp") => format!("image/{raster}"),
        _ => "application/octet-stream".into(),
    };
    // An `img` runs no script. Opened in any other way, the file is saved and not shown.
    let headers = [
        (header::CONTENT_TYPE, kind),
        (header::CONTENT_LENGTH, size.to_string()),
        (header::CONTENT_DISPOSITION, "attachment".into()),
        (
            header::CONTENT_SECURITY_POLICY,
            "sandbox; default-src 'none'; style-src 'unsafe-inline'; img-src data:".into(),
        ),
    ];
    let bytes = ReaderStream::with_capacity(tokio::fs::File::from_std(file.into_file()), 1 << 20);
    (headers, Body::from_stream(bytes)).into_response()
}
