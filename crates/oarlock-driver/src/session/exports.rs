//! What `oarlock compile` stores for a pipeline's steps, and what each of those fetches.

use std::path::PathBuf;

use oarlock_os::off_loop;
use oarlock_store::Owner;
use oarlock_types::{Blob, Image, Value};
use serde_json::{Value as Json, json};

use super::Driver;
use super::requests::refuse;
use crate::Error;
use crate::cluster::Venue;

impl Driver {
    pub(super) async fn export(
        &self,
        id: String,
        values: Vec<Value>,
        images: Vec<Option<Image>>,
    ) -> Result<Json, Error> {
        let cluster = self.cluster.as_ref().and_then(|cluster| Some((cluster.kubernetes()?, &cluster.venue)));
        let (Some((submitter, Venue::Kubernetes(_, profile))), Some(run)) = (cluster, self.run(&id)) else {
            return refuse("an export needs a profile whose backend is kubernetes".into());
        };
        let mut names = Vec::new();
        for image in images {
            let name = submitter.image(&id, image, false, true).await;
            names.push(name.or_else(|error| refuse(format!("a step cannot run: {error}")))?);
        }
        let (source, store) = (submitter.source(&run.watcher.run).await?, self.store.clone());
        off_loop(move || values.iter().try_for_each(|value| store.publish(&Owner(id.clone()), value)))
            .await?;
        let [endpoint, region] =
            if self.store.is_remote() { oarlock_store::s3_whereabouts()? } else { [None, None] };
        Ok(json!({
            "source": source, "root": submitter.root()?, "images": names, "profile": profile,
            "endpoint": endpoint, "region": region,
        }))
    }

    pub(super) async fn fetch(
        &self,
        owner: String,
        value: Value,
        source: Blob,
        into: PathBuf,
    ) -> Result<(), Error> {
        let store = self.store.clone();
        let fetched = off_loop(move || {
            oarlock_image::source::unpack(store.kept(&source)?, &into)?;
            store.retrieve(&Owner(owner), &value)
        });
        let place = &self.store.location.place;
        fetched
            .await
            .or_else(|error| refuse(format!("this step is not in {place}, or its run was removed: {error}")))
    }
}
