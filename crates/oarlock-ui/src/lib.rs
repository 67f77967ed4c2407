//! The web page and its API. It only reads the store, through the same code as the commands.

mod assets;
mod curves;
mod files;
mod graph;
mod guard;
mod listing;
mod logs;
mod models;
mod runs;

use std::io;
use std::net::{Ipv4Addr, TcpListener};
use std::sync::Arc;

use axum::Router;
use axum::extract::{Query, State};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, get};
use oarlock_store::{Error, Store};
use serde::de::DeserializeOwned;
use serde_json::{Value as Json, json};

const USUAL_PORTS: std::ops::Range<u16> = 7420..7520;

struct Site {
    store: Store,
    token: String,
    listing: listing::Listing,
    open_runs: runs::OpenRuns,
    models: models::Summaries,
}

pub struct Server {
    pub port: u16,
    listener: TcpListener,
    site: Arc<Site>,
}

impl Server {
    pub fn bind(store: Store, port: Option<u16>) -> io::Result<Self> {
        let bind = |port| TcpListener::bind((Ipv4Addr::LOCALHOST, port));
        let listener = match port {
            Some(port) => bind(port)
                .map_err(|error| io::Error::other(format!("cannot listen on port {port}: {error}")))?,
            None => USUAL_PORTS.into_iter().find_map(|port| bind(port).ok()).map_or_else(|| bind(0), Ok)?,
        };
        let (listing, open_runs, models) = Default::default();
        let site = Arc::new(Site { store, token: oarlock_os::new_secret()?, listing, open_runs, models });
        Ok(Self { port: listener.local_addr()?.port(), listener, site })
    }

    pub fn link(&self) -> String {
        format!("http://127.0.0.1:{}/?token={}", self.port, self.site.token)
    }

    /// For as long as the process lives.
    pub fn serve(self) -> io::Result<()> {
        let app = Router::new()
            .route("/api/runs", answer(listing::list))
            .route("/api/run", answer(runs::run))
            .route("/api/curves", answer(curves::curves))
            .route("/api/logs", answer(logs::tail))
            .route("/api/models", answer(models::list))
            .route("/api/model", answer(models::model))
            .route("/api/metrics.csv", get(curves::csv))
            .route("/api/file", get(files::file))
            .fallback(get(assets::asset))
            .layer(axum::middleware::from_fn_with_state(self.site.clone(), guard::guard))
            .with_state(self.site);
        self.listener.set_nonblocking(true)?;
        oarlock_os::block_on(async {
            axum::serve(tokio::net::TcpListener::from_std(self.listener)?, app).await
        })?
    }
}

/// A route that reads the store off the event loop, and gives JSON.
fn answer<Q: DeserializeOwned + Send + 'static>(
    read: fn(&Site, Q) -> Result<Json, Error>,
) -> MethodRouter<Arc<Site>> {
    get(move |State(site): State<Arc<Site>>, Query(query): Query<Q>| async move {
        let text = oarlock_os::off_loop(move || read(&site, query).map(|json| json.to_string())).await;
        text.map(|text| ([(header::CONTENT_TYPE, "application/json")], text)).map_err(failure)
    })
}

fn refusal(status: StatusCode, message: &str) -> Response {
    (status, [(header::CONTENT_TYPE, "application/json")], json!({"error": message}).to_string())
        .into_response()
}

fn failure(error: Error) -> Response {
    let is_absent = matches!(
        error,
        Error::NoSuchRun { .. } | Error::NoSuchJob { .. } | Error::Ambiguous { .. } | Error::Model(_)
    );
    refusal(
        if is_absent { StatusCode::NOT_FOUND } else { StatusCode::INTERNAL_SERVER_ERROR },
        &error.to_string(),
    )
}
